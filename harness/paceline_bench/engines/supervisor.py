"""Stands between the harness and a server, and ends the server's whole tree when either is gone.

It reads its orders from the first line of its input. The end of that input means "stop", so even a
harness that is killed outright leaves no server behind. It imports nothing of ours, to start at once.
"""

import contextlib
import ctypes
import json
import os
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
LOG_LIMIT, LOG_HEAD = 32 << 20, 1 << 20


def copy_log(output: IO[bytes], secrets: list[str]) -> None:
    """Copies the server's output without its secrets. Of a flood it keeps the start and the end."""
    while line := output.readline(1 << 20):
        for secret in secrets:
            line = line.replace(secret.encode(), b"***")
        with contextlib.suppress(OSError):  # A full disk must not block the server.
            if os.fstat(1).st_size + len(line) > LOG_LIMIT:
                os.ftruncate(1, LOG_HEAD)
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
    kill_at = time.monotonic() + GRACE_S
    asked: set[psutil.Process] = set()
    while (living := living_descendants()) and time.monotonic() < kill_at + 60:
        for process in living:
            with contextlib.suppress(psutil.Error):
                # Once the server itself has gone, what it left has nothing more to finish.
                if server.returncode is not None or time.monotonic() > kill_at:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(living)
        time.sleep(0.02)
    with contextlib.suppress(OSError):  # Where no subreaper exists, orphans are still in the group.
        os.killpg(server.pid, signal.SIGKILL)


def main() -> int:
    orders = json.loads(sys.stdin.readline())
    if sys.platform == "linux":  # Orphans then become our children, even if they left the process group.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        server = subprocess.Popen(
            orders["command"],
            env=orders["env"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        print(error)
        return 127
    copying = threading.Thread(target=copy_log, args=(server.stdout, orders["secrets"]), daemon=True)
    copying.start()

    def stop_after(wait: Callable[[], object]) -> None:
        wait()
        stop.set()

    for wait in (server.wait, lambda: os.read(0, 1)):
        threading.Thread(target=stop_after, args=[wait], daemon=True).start()
    stop.wait()
    end_tree(server)
    if orders["cleanup"]:
        subprocess.run(orders["cleanup"], env=orders["env"], capture_output=True)
    copying.join(2)
    status = server.wait()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(main())
