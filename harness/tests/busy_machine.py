"""Keeps a busy machine from failing a test. Run as a script, it is `bench` with `PATIENCE` applied."""

import functools
import math
import os
import signal
import time

import pytest

from paceline_bench.cli import main
from paceline_bench.results import validity

ROUNDS = int(os.environ.get("FAULT_ROUNDS", 1))
"""How much longer than usual the seeded tests run; ci/harness_faults.sh sets it."""
PATIENCE = dict.fromkeys(("LATE_MEDIAN_S", "LATE_TAIL_S", "SATURATED"), math.inf)
"""Limits under which a client never counts as behind, for the tests that are about something else."""


def best_of_three(test):
    """Try a test that reads a clock up to three times. A stall spoils one try, and a fault all three."""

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
    """Restore SIGINT, which a shell's background jobs and their children start out ignoring."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


if __name__ == "__main__":
    vars(validity).update(PATIENCE)
    main()
