"""The process between the harness and a server. It ends the server's whole tree when either one exits.

The first line of its standard input is the job, as JSON. The end of that input means "stop", so even a
harness that gets SIGKILL leaves no server behind. It imports nothing of the harness, so it starts at once.
"""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

import psutil

GRACE_S = 5
PR_SET_CHILD_SUBREAPER = 36
MAX_LOG_BYTES, LOG_HEAD_BYTES = 32 << 20, 1 << 20


def copy_log(output: IO[bytes], redactions: list[tuple[str, str]]) -> None:
    """Copy the server's output to ours, without secrets. A log that grows too large loses its middle."""
    rules = [(re.compile(pattern), replacement) for pattern, replacement in redactions]
    while line := output.readline(1 << 20):
        text = os.fsdecode(line)
        for pattern, replacement in rules:
            text = pattern.sub(replacement, text)
        line = os.fsencode(text)
        with contextlib.suppress(OSError):  # A full disk must not block the server.
            if os.fstat(1).st_size + len(line) > MAX_LOG_BYTES:
                os.ftruncate(1, LOG_HEAD_BYTES)
                os.write(1, b"\n[lines left out]\n")
            os.write(1, line)


def living_descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(process)
    return living


def end_tree(server: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM to every descendant, and SIGKILL to those that outlast the server or the grace period."""
    kill_at = time.monotonic() + GRACE_S
    terminated: set[psutil.Process] = set()
    while (living := living_descendants()) and time.monotonic() < kill_at + 60:
        for process in living:
            with contextlib.suppress(psutil.Error):
                if server.returncode is not None or time.monotonic() > kill_at:
                    process.kill()
                elif process not in terminated:
                    process.terminate()
        terminated.update(living)
        time.sleep(0.02)
    with contextlib.suppress(OSError):  # Where no subreaper exists, orphans are still in the group.
        os.killpg(server.pid, signal.SIGKILL)


def main() -> int:
    job = json.loads(sys.stdin.readline())
    if sys.platform == "linux":  # Orphans then become our children, even if they left the process group.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        server = subprocess.Popen(
            job["command"],
            env=job["env"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        print(error)
        return 127
    copying = threading.Thread(target=copy_log, args=(server.stdout, job["redactions"]), daemon=True)
    copying.start()

    def stop_after(wait: Callable[[], object]) -> None:
        wait()
        stop.set()

    for wait in (server.wait, lambda: os.read(0, 1)):
        threading.Thread(target=stop_after, args=[wait], daemon=True).start()
    stop.wait()
    end_tree(server)
    if job["cleanup"]:
        subprocess.run(job["cleanup"], env=job["env"], capture_output=True)
    copying.join(2)
    status = server.wait()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(main())
