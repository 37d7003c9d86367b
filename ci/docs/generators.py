"""Each kind of generated block, by the word that opens it."""

from ci.docs import chart, tables
from ci.docs.blocks import Generator

GENERATORS: dict[str, Generator] = {
    "speed": tables.speed_table,
    "losses": tables.losses_table,
    "engines": tables.engines_table,
    "kernels": tables.kernels_table,
    "calibration": tables.calibration_table,
    "value": tables.value_in_prose,
    "ratio": tables.ratio_in_prose,
    "chart": chart.speed_chart,
}
