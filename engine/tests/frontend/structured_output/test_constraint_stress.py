"""The promise of constraints at length: deep and wide grammars on a live server, beside a stream."""

import json
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from constraint_cases import Case, chained_refs, chained_rules, optional_keys, random_case
from http_client import Server
from huggingface_hub import hf_hub_download
from scripted import wait_until

pytestmark = pytest.mark.nightly

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_RANDOM_CASES = 1000
EXPECTED_ERRORS = {
    400: "The schema or grammar cannot be|The grammar is not valid",
    500: "does not fit its constraint|cannot be checked|The grammar failed",
}


@pytest.fixture(scope="module")
def live_server(tiny_model, tmp_path_factory):
    """`paceline serve` on random weights, with a real vocabulary."""
    folder = tmp_path_factory.mktemp("stress")
    shutil.copytree(tiny_model(vocab_size=49152, max_position_embeddings=512), folder, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(hf_hub_download(SMOLLM, name), folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --served-model-name tiny --dtype float32 --kv-cache-memory-bytes {2**27}"
    server = Server(f"http://127.0.0.1:{port}")

    def is_up():
        assert process.poll() is None
        with suppress(OSError):
            return server.fetch("/health")[0] == 200

    with subprocess.Popen([sys.executable, "-m", "paceline", "serve", folder, *flags.split()]) as process:
        try:
            wait_until(is_up, 120)
            yield server
        finally:
            process.terminate()


def matching(pattern):
    return lambda text: re.fullmatch(pattern, text)


def extreme_cases():
    """Return (name, structured_outputs, oracle, whether it must be served) for each extreme grammar."""
    nested = {"type": "null"}
    for _ in range(50):
        nested = {"type": "array", "items": nested, "minItems": 1, "maxItems": 1}
    served = {
        "20,000 choices": {"choice": [f"A{index:05}" for index in range(20_000)]},
        "enum of 20,000": {"json": {"enum": [f"code{index}" for index in range(20_000)]}},
        "4,000 optional keys": {"json": optional_keys(4000)},
        "1,000 chained refs": {"json": chained_refs(1000)},
        "50 nested arrays": {"json": nested},
        "anyOf of 1,000": {"json": {"anyOf": [{"const": {f"key{index}": index}} for index in range(1000)]}},
    }
    cases = [(name, form, Case(form).fits, True) for name, form in served.items()]
    cases.append(("3,500 chained rules", {"grammar": chained_rules(3500)}, matching("x*y"), True))
    doublings = "".join(f"r{index}: r{index + 1} r{index + 1}\n" for index in range(60)) + 'r60: "x"'
    parentheses = "".join(f"r{index}:{'(' * 20}r{index + 1}{')' * 20}\n" for index in range(4500))
    hostile = {
        "ambiguous": ('start: x\nx: x x | /[a-z]/ | " "', "[a-z ]+"),
        "2^60 by rules": (f"start: /[bc]{{9}}/ r0\n{doublings}", "(?!)"),
        "2^60 by terminals": (f"start: R0\n{doublings.replace('r', 'R')}", "(?!)"),
        "endless": ('start: /[bc]{9}/ x\nx: "a" x', "(?!)"),
        "a billion letters": ("start: /[bc]{9}a{1000000000}/", "(?!)"),
        "90,000 levels": (f'start: r0\n{parentheses}r4500: "x"', "x"),
        "100,000 parentheses": ("root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000, "a"),
    }
    return cases + [
        (name, {"grammar": text}, matching(form), False) for name, (text, form) in hostile.items()
    ]


def test_no_constraint_breaks_its_promise_or_harms_a_neighbour(live_server):
    closers = live_server.fetch("/tokenize", {"prompt": "<|im_end|>".join('",]}')})[1]["tokens"]
    finished, gaps = threading.Event(), []

    def stream_throughout():
        while not finished.is_set():
            fields = {"max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}
            last = time.monotonic()
            for chunk in live_server.client.completions.create(model="tiny", prompt="hi", **fields):
                gaps.append(time.monotonic() - last)
                last, ending = time.monotonic(), chunk.choices[0].finish_reason
            assert ending == "length"

    def run(seed, form, fits, closer_bias):
        body = {"prompt": "hi", "structured_outputs": form, "seed": seed, "max_tokens": 150}
        body["logit_bias"] = dict.fromkeys(closers, closer_bias)
        status, reply, _ = live_server.fetch("/v1/completions", body)
        if status != 200:
            assert re.search(EXPECTED_ERRORS[status], reply["error"]["message"]), (str(form)[:999], reply)
            return status
        (choice,) = reply["choices"]
        assert choice["finish_reason"] == "length" or fits(choice["text"]), (str(form)[:999], choice)
        return choice["finish_reason"]

    def run_random(seed):
        case = random_case(random.Random(seed), depth=5, width=6)
        return run(seed, case.form, case.fits, closer_bias=8)

    with ThreadPoolExecutor(1) as neighbour, ThreadPoolExecutor(4) as few, ThreadPoolExecutor(24) as many:
        streaming = neighbour.submit(stream_throughout)
        try:
            extremes = extreme_cases()
            running = {name: few.submit(run, 0, form, fits, 3) for name, form, fits, _ in extremes}
            endings = Counter(many.map(run_random, range(NUM_RANDOM_CASES)))
            extreme_endings = {name: future.result() for name, future in running.items()}
        finally:
            finished.set()
        streaming.result()
    gaps.sort()
    print(dict(endings), json.dumps(extreme_endings, indent=1))
    print(
        f"{len(gaps)} chunks beside them: median gap {gaps[len(gaps) // 2]:.3f} s, longest {gaps[-1]:.2f} s"
    )
    assert endings["stop"] > 0.6 * NUM_RANDOM_CASES
    assert all(extreme_endings[name] == "stop" for name, *_, must_serve in extremes if must_serve)
    assert live_server.fetch("/health")[0] == 200
