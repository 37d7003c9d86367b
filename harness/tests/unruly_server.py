"""The server of known timing, with a child that ignores SIGTERM and has left its process group.

Usage: unruly_server.py FOLDER MODE --port PORT. Each process notes its id in FOLDER.
While the path in $HOLD exists, a request for `HELD_LENGTH` tokens is never answered.
"""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from paceline_bench.calibration import truth_server

FATAL_LENGTH, HELD_LENGTH = 13, 14
folder, mode = Path(sys.argv.pop(1)), sys.argv.pop(1)
earlier = [path.name for path in folder.iterdir() if psutil.pid_exists(int(path.name))]
print("still running:", earlier, "key:", os.environ.get("SERVER_API_KEY"), flush=True)
print("peers:", os.environ.get("PEERS"), flush=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not (child := os.fork()):
    os.setsid()
    time.sleep(300)
    os._exit(0)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
for pid in (os.getpid(), child):
    (folder / str(pid)).touch()
if mode == "fails":
    sys.exit("CUDA out of memory")
if mode == "never-ready":
    time.sleep(300)


class Fragile(truth_server.Job):
    def play(self, start):
        if self.limit == FATAL_LENGTH:
            print("illegal memory access", flush=True)
            os._exit(3)
        if self.limit == HELD_LENGTH and "HOLD" in os.environ and Path(os.environ["HOLD"]).exists():
            return iter(())
        return super().play(start)


truth_server.Job = Fragile
asyncio.run(truth_server.main())
