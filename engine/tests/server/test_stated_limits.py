"""Every limit in the manual, at its value and just past it, in processes with capped memory and time."""

import io
import json
import re
import resource
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import scripted
from http_client import Server
from pictures import data_url, file_of
from PIL import Image

from paceline.config import ConfigError, EngineConfig

pytestmark = pytest.mark.slow

CONTEXT, MIB = 4098, 2**20
COMPLETE, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
# This template renders only the last message and no tools, so that no other limit is met first.
SHORT_TEMPLATE = "{{ messages[-1].content }}"


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (1536 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (90, 90))


@contextmanager
def capped_server(folder, *flags):
    words = [
        sys.executable,
        scripted.__file__,
        "serve",
        folder,
        "--port=0",
        f"--max-model-len={CONTEXT}",
        *flags,
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=cap) as process:
        try:
            yield Server(
                next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            )
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def generating(scripted_folder):
    with capped_server(
        scripted_folder, "--chat-template", SHORT_TEMPLATE, "--hf-overrides.vocab_size=2048"
    ) as server:
        yield server


def completion(**fields):
    return COMPLETE, {"prompt": "a", "max_tokens": 1} | fields


def chat(**fields):
    return CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | fields


def padded(wrap, size):
    """Return `wrap(text)`, with as much text as makes its JSON `size` bytes long."""
    return wrap("a" * (size - len(json.dumps(wrap(""), separators=(",", ":")))))


def schema(size):
    return completion(guided_json=padded(lambda text: {"description": text}, size))


def forced_tool(size):
    parameters = padded(lambda text: {"type": "object", "description": text}, size)
    return chat(tools=[{"function": {"name": "f", "parameters": parameters}}], tool_choice="required")


def lists_of(total, size):
    return [[9] * min(size, total - start) for start in range(0, total, size)]


def echo(size):
    messages = [{"role": "assistant", "content": "a" * (size // 2 + size % 2)}]
    return chat(messages=messages, echo=True, n=2, truncate_prompt_tokens=1)


# The limit, the request of a given size, and what the refusal says.
LIMITS = {
    "prompt": (CONTEXT - 1, lambda size: completion(prompt=[9] * size), "maximum context length is 4098"),
    "output": (2, lambda size: completion(prompt=[9] * 4096, max_tokens=size), "and 3 for the output"),
    "logprobs": (20, lambda size: completion(logprobs=size), "logprobs must be .* to 20"),
    "top_logprobs": (
        20,
        lambda size: chat(logprobs=True, top_logprobs=size),
        "top_logprobs must be .* to 20",
    ),
    "prompt_logprobs": (
        20,
        lambda size: completion(prompt_logprobs=size),
        "prompt_logprobs must be .* to 20",
    ),
    "all prompt_logprobs": (
        2**16,
        lambda size: completion(prompt=lists_of(size, 4096), prompt_logprobs=15),
        "at most 1048576 entries",
    ),
    "n": (1024, lambda size: completion(n=size), "n must be .* to 1024"),
    "prompts times n": (512, lambda size: completion(prompt=["a"] * size, n=2), "at most 1024 completions"),
    "tokens times n": (
        4096,
        lambda size: completion(prompt=[9] * size, n=1024, max_tokens=0),
        "most 4194304",
    ),
    "stop": (64, lambda size: completion(stop=["x"] * size), "stop may hold at most 64"),
    "a stop string": (256, lambda size: completion(stop="x" * size), "1 to 256 characters"),
    "bad_words": (256, lambda size: completion(bad_words=["x"] * size), "bad_words may hold at most 256"),
    "a bad word": (256, lambda size: completion(bad_words=["x" * size]), "1 to 256 characters"),
    "stop_token_ids": (1024, lambda size: completion(stop_token_ids=[9] * size), "at most 1024 tokens"),
    "logit_bias": (
        1024,
        lambda size: completion(logit_bias=dict.fromkeys(range(size), 1)),
        "at most 1024 tokens",
    ),
    "schema": (256 * 1024, schema, "at most 262144 bytes"),
    "forced tools": (512 * 1024, forced_tool, "at most 524288 bytes"),
    "messages": (
        2**15,
        lambda size: chat(messages=[{"role": "user", "content": "a"}] * size),
        "at most 32768",
    ),
    "echo": (2**24, echo, "echo may hold at most 16777216"),
    "cache_salt": (1024, lambda size: completion(cache_salt="s" * size), "1 to 1024 characters"),
    "request_id": (256, lambda size: completion(request_id="r" * size), "length <= 256.*request_id"),
    "priority": (2**31 - 1, lambda size: completion(priority=size), "priority must be .* to 2147483647"),
    "tokenize": (
        2**22,
        lambda size: ("/tokenize", {"prompt": "<pad>" * (size // 5) + "a" * (size % 5)}),
        "4194304",
    ),
}


def try_limit(server, limit, request, cause, status=400):
    refused, reply, _ = server.fetch(*request(limit + 1))
    assert refused == status
    assert re.search(cause, reply["error"]["message"])
    assert server.fetch(*request(limit))[0] == 200


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_served_and_one_past_it_refused(generating, name):
    try_limit(generating, *LIMITS[name])


def test_the_largest_body_is_cut_to_fit_without_tokenising_it_whole(generating):
    def body(size, **fields):
        text = json.dumps({"max_tokens": 1, "return_token_ids": True, "prompt": "!"} | fields).encode()
        return text.replace(b"!", b"a " * ((size - len(text)) // 2) + b"b" * ((size - len(text)) % 2) + b"c")

    status, reply, _ = generating.fetch(COMPLETE, body(16 * MIB, truncate_prompt_tokens=-1))
    token_ids = reply["choices"][0]["prompt_token_ids"]
    assert (status, len(token_ids), token_ids[-1]) == (200, CONTEXT - 1, 74)
    for fields in ({}, {"truncate_prompt_tokens": 2**40}):
        reply = generating.fetch(COMPLETE, body(16 * MIB, **fields))[1]
        assert re.search(r"needs more: its prompt has 1677\d+ characters", reply["error"]["message"])
    status, reply, _ = generating.fetch(COMPLETE, b"{}", {"content-length": 16 * MIB + 1})
    assert (status, "limit of 16777216 bytes" in reply["error"]["message"]) == (413, True)


def test_the_queue_takes_its_last_sequence_and_no_more(scripted_folder):
    with capped_server(scripted_folder) as server, ExitStack() as streams:

        def hold(count):
            create = server.client.completions.create
            streams.enter_context(create(model="", prompt="a", max_tokens=4096, n=count, stream=True))

        for count in [1024] * 63 + [1023]:
            hold(count)
        status, reply, _ = server.fetch(*completion(n=2))
        assert (status, "at most 65536 sequences" in reply["error"]["message"]) == (429, True)
        hold(1)


def test_the_limits_of_pooling(scripted_folder):
    def inputs(make, size):
        return EMBED, {"input": make(size)}

    with capped_server(scripted_folder, "--runner", "pooling") as server:
        try_limit(server, 2048, partial(inputs, lambda size: ["a"] * size), "1 to 2048 entries")
        try_limit(server, CONTEXT, partial(inputs, lambda size: [9] * size), "an input has 4099")
        try_limit(server, 2**22, partial(inputs, lambda size: lists_of(size, 4096)), "at most 4194304 tokens")
        try_limit(server, 2, lambda size: (EMBED, {"input": "a", "dimensions": size}), "from 1 to 2")
        try_limit(
            server, 2048, lambda size: ("/rerank", {"query": "a", "documents": ["a"] * size}), "1 to 2048"
        )


READER = """
import sys
from pathlib import Path
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig
from paceline.server.settings import ServerConfig
{}
for path in map(Path, sys.argv[1:]):
    try:
        print(read(path))
    except RequestError as error:
        print(error)
"""


def read_capped(folder, reader, *contents):
    paths = [folder / str(number) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    words = [sys.executable, "-c", READER.format(reader), *paths]
    return subprocess.check_output(words, text=True, preexec_fn=cap).splitlines()


def test_the_limits_of_an_image(tmp_path):
    reader = (
        "from paceline.frontend.multimodal.images import open_image\n"
        "read = lambda path: open_image(path.read_text(), FrontendConfig()).size"
    )
    files = [file_of(Image.new("1", (8192, height))) for height in (8192, 8193)]
    files += [file_of(Image.new("1", (1, 1))).ljust(size) for size in (16 * MIB, 16 * MIB + 1)]
    assert read_capped(tmp_path, reader, *(data_url(each).encode() for each in files)) == [
        "(8192, 8192)",
        "An image cannot be used: it has 8192 by 8193 pixels, of 67108864 allowed.",
        "(1, 1)",
        "An image cannot be used: it is larger than the limit of 16777216 bytes (--max-image-bytes).",
    ]


def test_the_limits_of_a_recording(tmp_path):
    soundfile = pytest.importorskip("soundfile")

    def silence(frames, rate):
        with soundfile.SoundFile(buffer := io.BytesIO(), "w", rate, 1, "PCM_16", format="WAV") as file:
            file.buffer_write(bytes(2 * frames), "int16")
        return buffer.getvalue()

    reader = (
        "from paceline.frontend.multimodal.audio import read_sound\n"
        "read = lambda path: len(read_sound(path.read_bytes(), 1000, ServerConfig().max_audio_seconds))"
    )
    sounds = [(1_800_000, 1000), (1_800_001, 1000), (384, 384_000), (384, 384_001)]
    assert read_capped(tmp_path, reader, *(silence(*each) for each in sounds)) == [
        "1800000",
        "The audio is longer than the limit of 1800 s at 1000 Hz.",
        "1",
        "The audio's sample rate may be at most 384000.",
    ]


@pytest.mark.parametrize(("name", "limit"), [("max_loras", 256), ("max_lora_rank", 512)])
def test_the_limits_of_adapters(name, limit):
    EngineConfig(model="m", **{name: limit})
    with pytest.raises(ConfigError, match=f"{name} must be at most {limit}"):
        EngineConfig(model="m", **{name: limit + 1})
