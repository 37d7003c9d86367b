"""The server under test: its flags, its process and its measurements."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from ci.soak.mix import CONTEXT, MAX_BODY_BYTES, SERVED_ADAPTERS
from ci.soak.wire import HOST, Connection, http_request
from paceline_bench.checkpoints.locate import adapters_path, model_config, weights_path, write_if_random

PACELINE = (sys.executable, "-m", "paceline")
FEATURES = ("adapters", "speculation", "offload")
BLOCK_SIZE, BLOCKS, HOST_BLOCKS = 64, 32, 128
MAX_OPEN = 768  # more than the mix opens, and fewer than a crowd
ADAPTERS, RANK = SERVED_ADAPTERS + 3, 8
START_SECONDS = 600
# The random checkpoint's own template has no place for tools.
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)


def prepare(model: str, features: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Write the checkpoint. Return the arguments of `serve`, and each adapter's path by its name."""
    write_if_random(model)
    flags = f"""
        --host {HOST} --port 0 --max-model-len {CONTEXT} --max-num-seqs 32 --max-num-batched-tokens 256
        --block-size {BLOCK_SIZE} --num-gpu-blocks-override {BLOCKS} --api-server-count 2
        --max-open-sequences {MAX_OPEN} --max-body-bytes {MAX_BODY_BYTES}
        --tool-call-parser hermes --reasoning-parser qwen3
    """.split()
    flags += ["--chat-template", CHAT_TEMPLATE]
    adapters = {}
    if "generation" not in features:
        flags += ["--runner", "pooling", "--convert", "embed"]
    if "adapters" in features:
        write_if_random(model, ADAPTERS, RANK)
        adapters = {path.name: str(path) for path in sorted(adapters_path(model, ADAPTERS, RANK).iterdir())}
        flags += ["--enable-lora", "--max-loras", "2", "--allow-runtime-lora-updating"]
        flags += ["--lora-modules", *map("=".join, list(adapters.items())[:SERVED_ADAPTERS])]
    if "speculation" in features:
        drafting = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
        flags += ["--speculative-config", json.dumps(drafting)]
    if "offload" in features:
        shape = model_config(model) or {}
        values = 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
        flags += ["--kv-offloading-size", str(HOST_BLOCKS * BLOCK_SIZE * values * 2 / 2**30)]  # in 16 bits
    return [weights_path(model), *flags], adapters


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    async def get(self, path: str) -> str:
        connection = Connection(self.port)
        try:
            response = await connection.send_request(http_request("GET", path))
        finally:
            connection.close()
        if response.status != 200:
            raise ConnectionError(f"{path} gave {response.status}")
        return response.body.decode()

    async def metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families(await self.get("/metrics"))
        return {each.name.partition(":")[2]: each.value for family in families for each in family.samples}

    def resident_mib(self) -> list[float]:
        """Return each process's resident memory, in order of start: supervisor, engine, front ends."""
        root = psutil.Process(self.process.pid)
        children = sorted(root.children(recursive=True), key=lambda child: (child.create_time(), child.pid))
        return [round(each.memory_info().rss / 2**20, 1) for each in [root, *children]]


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
