"""Measures the CPU time that the server spends around the model: measure_front_end.py TOKENIZER

The engine core is replaced by one that gives every request a random token at a fixed pace.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import time

import psutil
import uvloop

from paceline import cli
from paceline.messages import EngineInfo, StepOutput

VOCAB = 49152
# name, requests at once, prompt tokens, output tokens, rounds
CASES = [
    ("1,000 streams", 1000, 8, 256, 1),
    ("one stream", 1, 8, 4000, 1),
    ("requests of 512 ids", 1000, 512, 1, 3),
    ("requests of 8,192 ids", 200, 8192, 1, 3),
]


class PacedEngine:
    info = EngineInfo(device="cpu", dtype="float32", vocab_size=VOCAB, max_model_len=16384, kv_cache_tokens=0)

    def __init__(self, config):
        self.left, self.tokens = {}, random.choices(range(300, VOCAB), k=100_000)

    @property
    def busy(self):
        return bool(self.left)

    def add(self, request):
        self.left[request.id] = request.max_tokens

    def step(self):
        time.sleep(max(0.0007, len(self.left) / 50_000))
        ids, at = list(self.left), random.randrange(90_000)
        finished = {id: "length" for id, left in self.left.items() if left == 1}
        self.left = {id: left - 1 for id, left in self.left.items() if left > 1}
        return StepOutput(ids, self.tokens[at : at + len(ids)], finished=finished)


class Stream(asyncio.Protocol):
    def __init__(self):
        self.done, self.chunks = asyncio.get_running_loop().create_future(), 0

    def data_received(self, data):
        self.chunks += data.count(b"data: {")
        if data.endswith(b"0\r\n\r\n"):
            self.done.set_result(self.chunks)


async def load(port, requests, prompt_tokens, output_tokens):
    prompt = random.choices(range(VOCAB), k=prompt_tokens)
    body = json.dumps({"prompt": prompt, "max_tokens": output_tokens, "stream": True}).encode()
    connect = asyncio.get_running_loop().create_connection
    connections = [await connect(Stream, "127.0.0.1", port) for _ in range(requests)]
    for transport, _ in connections:
        transport.write(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    chunks = sum([await stream.done for _, stream in connections])
    for transport, _ in connections:
        transport.close()
    return chunks


def main(tokenizer):
    words = [sys.executable, __file__, "serve", tokenizer, "--port", "0", "--disable-log-stats"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(at[1]) for line in server.stderr if (at := re.search(r"Serving.*:(\d+)", line)))
            children = sorted(psutil.Process(server.pid).children(), key=lambda child: child.pid)
            uvloop.run(load(port, 1000, 8, 64))
            for name, requests, prompt_tokens, output_tokens, rounds in CASES:
                before, start = [sum(child.cpu_times()[:2]) for child in children], time.monotonic()
                chunks = sum(
                    uvloop.run(load(port, requests, prompt_tokens, output_tokens)) for _ in range(rounds)
                )
                tokens, seconds = requests * output_tokens * rounds, time.monotonic() - start
                engine, front = (sum(c.cpu_times()[:2]) - b for c, b in zip(children, before, strict=True))
                unit = "token" if output_tokens > 1 else "request"
                print(
                    f"{name}: front end {front / tokens * 1e6:.1f} us and"
                    f" engine {engine / tokens * 1e6:.1f} us a {unit};"
                    f" {tokens / seconds:,.0f} a second, {tokens / chunks:.2f} tokens a chunk"
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    cli.main(start=PacedEngine) if sys.argv[1] == "serve" else main(sys.argv[1])
