"""Runs `bench`, and injects a fault as it starts a process or writes a file.

Usage: faulty_bench.py FAULT PATTERN SKIPPED SHARE ARGUMENT...

FAULT is `killed` (SIGKILL) or `full` (the disk fills). It comes at a command line or a file name that holds
PATTERN, after SKIPPED earlier matches. SHARE is the part of the file written by then, or a delay in seconds.
"""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from busy_machine import PATIENCE

from paceline_bench.cli import main
from paceline_bench.results import validity

fault, pattern, skipped, share = (kind(sys.argv.pop(1)) for kind in (str, str, int, float))
ballast = Path(tempfile.gettempdir(), "ballast")
events = ("subprocess.Popen", "os.rename" if fault == "killed" else "open")


def watch(event, arguments):
    global skipped
    if event not in events or pattern not in str(arguments[event == "subprocess.Popen"]):
        return
    if event == "open" and not arguments[2] & os.O_CREAT:
        return
    if (skipped := skipped - 1) != -1:
        return
    if fault == "full":
        assert os.statvfs(ballast.parent).f_blocks < 1000, "only a small disk of the test's own is filled"
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(4 << 20))
    elif event == "os.rename":
        os.truncate(arguments[0], int(share * Path(arguments[0]).stat().st_size))
        signal.raise_signal(signal.SIGKILL)
    else:
        threading.Timer(share, os.kill, [os.getpid(), signal.SIGKILL]).start()


sys.addaudithook(watch)
vars(validity).update(PATIENCE)
main()
