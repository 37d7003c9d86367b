"""Moved to runner/ceilings.py and results/ceilings.py. This file goes once nothing imports it."""

from paceline_bench.results.ceilings import Ceilings as Ceilings
from paceline_bench.results.ceilings import Device as Device
from paceline_bench.runner.ceilings import measure_ceilings as measure_ceilings
