"""What keeps a busy machine from failing a test. As a script, it is `bench` with `PATIENCE`."""

import functools
import math
import os
import signal
import time

import pytest

from paceline_bench.cli import main
from paceline_bench.results import verdicts

ROUNDS = int(os.environ.get("FAULT_ROUNDS", 1))
"""How much longer than usual the seeded tests run; ci/harness_faults.sh sets it."""
PATIENCE = dict.fromkeys(("LATE_MEDIAN_S", "LATE_TAIL_S", "SATURATED"), math.inf)
"""For tests of anything but the verdict on a client that fell behind."""


def best_of_three(test):
    """For a test that must read a clock. A stall spoils one try; a fault spoils all three."""

    @functools.wraps(test)
    def tries(*fixtures, **named):
        for _ in range(2):
            try:
                return test(*fixtures, **named)
            except AssertionError as error:
                print(f"Trying again after: {error}")
        return test(*fixtures, **named)

    return pytest.mark.clock(tries)


def heed_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


if __name__ == "__main__":
    vars(verdicts).update(PATIENCE)
    main()
