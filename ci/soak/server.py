"""The server under test: its flags, its process and its measurements."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from ci.soak.cases import CONTEXT, MAX_BODY_BYTES, SERVED_ADAPTERS
from ci.soak.checkpoints import Checkpoints
from ci.soak.wire import HOST, Connection, Response, http_request

PACELINE = (sys.executable, "-m", "paceline")
FEATURES = ("adapters", "speculation", "offload", "updates")
BLOCK_SIZE, BLOCKS, HOST_BLOCKS = 64, 32, 128
HYBRID_BLOCKS = 64  # each request's state takes several
MAX_OPEN = 768  # more than the mix opens, and fewer than a crowd
STORE_BYTES = 2**18  # tiny like the KV cache, so that it is full long before the second half
START_SECONDS = 600
# A random shape's own template has no place for tools.
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)


def serve_arguments(checkpoints: Checkpoints, features: Collection[str]) -> list[str]:
    is_hybrid = "text_config" in checkpoints.config
    flags = f"""
        --host {HOST} --port 0 --max-model-len {CONTEXT} --max-num-seqs 32 --max-num-batched-tokens 256
        --block-size {BLOCK_SIZE} --num-gpu-blocks-override {HYBRID_BLOCKS if is_hybrid else BLOCKS}
        --max-open-sequences {MAX_OPEN} --max-body-bytes {MAX_BODY_BYTES}
        --response-store-bytes {STORE_BYTES} --api-server-count 2
    """.split()
    if not is_hybrid:
        flags += [
            "--tool-call-parser",
            "hermes",
            "--reasoning-parser",
            "qwen3",
            "--chat-template",
            CHAT_TEMPLATE,
        ]
    if "generation" not in features:
        flags += ["--runner", "pooling", "--convert", "embed"]
    if "adapters" in features:
        flags += ["--enable-lora", "--max-loras", "2", "--allow-runtime-lora-updating"]
        flags += ["--lora-modules", *map("=".join, list(checkpoints.adapters.items())[:SERVED_ADAPTERS])]
    if "speculation" in features:
        drafting = {"method": "mtp" if is_hybrid else "ngram", "num_speculative_tokens": 4, "adaptive": False}
        flags += ["--speculative-config", json.dumps(drafting)]
    elif is_hybrid:
        flags += ["--no-speculation"]
    if "updates" in features:
        flags += ["--server-dev-mode", "--enable-sleep-mode"]
    if "offload" in features:
        shape = checkpoints.config.get("text_config", checkpoints.config)
        values = 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
        flags += ["--kv-offloading-size", str(HOST_BLOCKS * BLOCK_SIZE * values * 2 / 2**30)]  # in 16 bits
    return [checkpoints.versions[0], *flags]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    async def send(self, request: bytes) -> Response:
        connection = Connection(self.port)
        try:
            return await connection.send_request(request)
        finally:
            connection.close()

    async def get(self, path: str) -> str:
        response = await self.send(http_request("GET", path))
        if response.status != 200:
            raise ConnectionError(f"{path} gave {response.status}")
        return response.body.decode()

    async def metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families(await self.get("/metrics"))
        return {each.name.partition(":")[2]: each.value for family in families for each in family.samples}

    def resident_mib(self) -> dict[str, float]:
        """Return each process's resident memory, by its role. A helper keeps its number for life."""
        root = psutil.Process(self.process.pid)
        engine, *front_ends = sorted(root.children(), key=lambda child: (child.create_time(), child.pid))
        named = {"supervisor": root, "engine": engine}
        named |= {f"front end {index}": each for index, each in enumerate(front_ends)}
        named |= {f"helper {each.pid}": each for each in root.children(True) if each not in named.values()}
        sizes = {}
        for name, each in named.items():
            with suppress(OSError):  # such as a compiler that has just finished
                sizes[name] = _resident_mib(each.pid)
        return sizes


def _resident_mib(pid: int) -> float:
    """Leave out the pages of files, such as libraries, which the system reads and drops as it likes."""
    kib = dict(re.findall(r"(\w+):\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    return round((int(kib.get("VmRSS", 0)) - int(kib.get("RssFile", 0))) / 1024, 1)


@contextmanager
def running(command: list[str], log: Path) -> Iterator[Server]:
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(r"Serving .* at http://\S+:(\d+)\n", log.read_text(errors="replace"))):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"The server did not start:\n{log.read_text(errors='replace')[-4000:]}")
            time.sleep(0.05)
        yield Server(process, int(found[1]))
    finally:
        process.terminate()
        try:
            process.wait(60)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
