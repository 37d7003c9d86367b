"""The server of known timing, with a child that ignores SIGTERM and has left its process group.

Usage: unruly_server.py FOLDER MODE --port PORT. Each process notes its id in FOLDER.
While the path in $HOLD exists, a request for `HELD_LENGTH` tokens is never answered.
A request for `FATAL_LENGTH` tokens crashes the server.
The file in $FAULT names a fault, and the number of timed requests after which it happens, once.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from paceline_bench.calibration import truth_server

FATAL_LENGTH, HELD_LENGTH = 13, 14
folder, mode = Path(sys.argv.pop(1)), sys.argv.pop(1)
earlier = [path.name for path in folder.iterdir() if psutil.pid_exists(int(path.name))]
print("still running:", earlier, flush=True)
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


def flood():
    while True:
        print("x" * 9999)


def strike(fault):
    print("struck by", fault, flush=True)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "floods":
        threading.Thread(target=flood).start()
        time.sleep(0.5)
    elif fault == "compiles":
        print("WARNING Triton kernel JIT compilation during inference: fused_moe_kernel.", flush=True)
    elif fault == "compiles-silently":
        subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"])
    else:
        time.sleep(300)


fault, countdown = "", -1
if (fault_file := Path(os.environ.get("FAULT", ""))).is_file():
    fault, countdown = json.loads(fault_file.read_text())
    fault_file.unlink()
if fault == "never-ready":
    strike(fault)


class Fragile(truth_server.Job):
    def play(self, start):
        global countdown
        if self.limit > 2 and (countdown := countdown - 1) == -1:
            strike(fault)
        if self.limit == FATAL_LENGTH:
            print("illegal memory access", flush=True)
            os._exit(3)
        if self.limit == HELD_LENGTH and "HOLD" in os.environ and Path(os.environ["HOLD"]).exists():
            return iter(())
        return super().play(start)


truth_server.Job = Fragile
asyncio.run(truth_server.main())
