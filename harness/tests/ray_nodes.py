"""A real Ray cluster of two nodes, each a network namespace that reaches only the other.

Ray binds the machine's address and calls out, so nothing may start or join it from outside: a driver is a
process too, started with `cluster.head.command(...)`.
"""

import contextlib
import importlib.util
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import pytest

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_enable_worker_prestart": 0,
    "RAY_enable_metrics_collection": 0,
    "RAY_health_check_initial_delay_ms": 0,
    "RAY_health_check_period_ms": 500,
    "GLOO_SOCKET_IFNAME": "eth0",
}
PORT = 6379


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@dataclass
class Node:
    namespace: str
    address: str

    def command(self, *words):
        """For `subprocess`: runs `words` on this node, with the process id that `Popen` reports."""
        settings = (f"{name}={value}" for name, value in SETTINGS.items())
        return ["ip", "netns", "exec", self.namespace, "env", *settings, *map(str, words)]

    def pids(self):
        return list(map(int, ip("netns", "pids", self.namespace).split()))

    def start(self, *flags):
        resources = ["--num-cpus=2", "--num-gpus=0", f"--object-store-memory={100 << 20}"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
        start.append("--include-log-monitor=false")
        # Not a pipe, which Ray's daemons would hold open.
        with tempfile.TemporaryFile("w+") as log:
            command = self.command(*start, f"--node-ip-address={self.address}", *resources, *flags)
            status = subprocess.run(command, stdout=log, stderr=log, timeout=180).returncode
            log.seek(0)
            assert status == 0, log.read()

    def power_off(self):
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)


@dataclass
class Cluster:
    head: Node
    worker: Node

    @property
    def address(self):
        return f"{self.head.address}:{PORT}"


@pytest.fixture(scope="session")
def ray_head():
    if os.geteuid() or not shutil.which("ip") or not importlib.util.find_spec("ray"):
        pytest.skip("needs root, iproute2 and Ray")
    head, worker = nodes = [Node(f"paceline-{os.getpid()}-{n}", f"192.0.2.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))  # Short: it holds sockets.
        for node in nodes:
            try:
                ip("netns", "add", node.namespace)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"needs network namespaces: {error.stderr}")
            stack.callback(ip, "netns", "delete", node.namespace)
            stack.callback(node.power_off)
        ip(
            "-n",
            head.namespace,
            "link",
            "add",
            "eth0",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            worker.namespace,
        )
        for node in nodes:
            ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", node.namespace, "link", "set", link, "up")
        head.start(
            "--head", f"--port={PORT}", "--include-dashboard=false", "--no-monitor", f"--temp-dir={folder}"
        )
        yield Cluster(head, worker)


@pytest.fixture
def ray_cluster(ray_head):
    """One for the session. A test may power the worker off; the next finds it running again."""
    if not ray_head.worker.pids():
        ray_head.worker.start(f"--address={ray_head.address}")
    return ray_head
