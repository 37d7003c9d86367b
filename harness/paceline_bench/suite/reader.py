from paceline_bench.suite_reader import Choices, check_engines, new_engine, read_suite  # noqa: F401
