"""Each kind of generated block, by the word that opens it."""

from ci.docs import chart, flag_reference, other_measurements, python_reference, suite_reference, tables
from ci.docs.blocks import Generator

GENERATORS: dict[str, Generator] = {
    "speed": tables.speed_table,
    "losses": tables.losses_table,
    "engines": tables.engines_table,
    "kernels": tables.kernels_table,
    "sweep": tables.sweep_table,
    "calibration": other_measurements.calibration_table,
    "draft-lm-head": other_measurements.draft_lm_head_table,
    "overlap": other_measurements.overlap_table,
    "sleep": other_measurements.sleep_table,
    "soak": other_measurements.soak_table,
    "value": tables.value_in_prose,
    "ratio": tables.ratio_in_prose,
    "chart": chart.speed_chart,
    "paceline-flags": flag_reference.paceline_flags,
    "bench-flags": flag_reference.bench_flags,
    "vllm-names": flag_reference.vllm_names,
    "suite-keys": suite_reference.suite_keys,
    "python-names": python_reference.python_names,
}
