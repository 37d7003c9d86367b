"""Times the front end for one more turn of a long conversation, and the masks of forced tool calls.

    python engine/tests/measure_long_chat.py [MODEL] [--chat-template FILE ...] [--tokens 60000] [--masks]

Only the model's tokenizer and template are read. A turn's CPU time runs from the request's JSON to the
engine's message. The conversation is an agent's: 20 strict tools, and results of about 500 tokens of code.
With another template, the model's tokenizer gains that template's markers as tokens, as its own would have.
"""

import argparse
import gc
import json
import random
import shutil
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import tokenizers
from chat_cases import markers_in

from paceline.config import EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.chat.conversation import Conversation
from paceline.frontend.chat.turn import admit_conversation
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.params import SamplingParams
from paceline.frontend.settings import FrontendConfig
from paceline.matchers import compile_matcher
from paceline.messages import EngineInfo

TIMED_TURNS, RESULT_CHARACTERS = 15, 1800
PROPERTIES = {"path": {"type": "string"}, "limit": {"type": "integer"}, "mode": {"enum": ["read", "write"]}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool_{index}",
            "description": "Does one thing to a file. " * 8,
            "parameters": {
                "type": "object",
                "properties": PROPERTIES | {f"flag_{index}": {"type": "boolean"}},
            },
            "strict": True,
        },
    }
    for index in range(20)
]


def step(index, source):
    arguments = json.dumps({"path": f"src/file_{index}.py", "limit": index})
    call = {
        "id": f"call{index:05}",
        "type": "function",
        "function": {"name": "tool_0", "arguments": arguments},
    }
    result = source[index * RESULT_CHARACTERS :][:RESULT_CHARACTERS]
    return [
        {"role": "assistant", "reasoning": f"File {index} comes next.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def time_turns(input_processor, tokens):
    files = sorted(Path(json.__file__).parents[1].glob("[a-h]*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    messages, times = [{"role": "user", "content": "Read the project."}], []
    tools = TOOLS if input_processor.assets.chat_format.tools else None
    while len(times) < TIMED_TURNS:
        messages += step(len(messages) // 2, source)
        body = msgspec.json.encode({"messages": messages, "tools": tools})
        started = time.process_time()
        conversation = Conversation(**msgspec.json.decode(body))
        request = admit_conversation(input_processor, conversation, SamplingParams()).sequences[0].request
        msgspec.msgpack.encode(request)
        if len(request.prompt) >= tokens:
            times.append(1000 * (time.process_time() - started))
        elif len(request.prompt) < tokens // 2:  # on the way there, most turns can be skipped
            for _ in range(tokens // 2500):
                messages += step(len(messages) // 2, source)
    print(f"one more turn, up to {len(request.prompt)} tokens in {len(messages)} messages: {spread(times)}")


def time_masks(input_processor, tool_choice):
    """Walk through the grammar as a random model would."""
    conversation = Conversation(
        messages=[{"role": "user", "content": "Go."}],
        tools=TOOLS,
        tool_choice=tool_choice,
        reasoning_effort="none",
    )
    request = admit_conversation(input_processor, conversation, SamplingParams()).sequences[0].request
    rng, times = random.Random(0), []
    for _ in range(8):
        matcher = compile_matcher(request.logits_processors.grammar).deep_copy()
        for _ in range(100):
            started = time.thread_time()
            mask = matcher.compute_bitmask()
            times.append(1000 * (time.thread_time() - started))
            token = int(
                rng.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0])
            )
            if token in request.stop_token_ids:
                break
            matcher.consume_token(token)
    print(f"one mask under {tool_choice}: {spread(times)}")


def spread(times):
    return f"median {statistics.median(times):.2f} ms, least {min(times):.2f}, most {max(times):.2f}"


def with_template(model, template, folder):
    """Write the model's tokenizer to `folder`, with another chat template and its markers."""
    original = Assets(EngineConfig(model=model), FrontendConfig()).tokenizer.path
    source = template.read_text(encoding="utf-8")
    backend = tokenizers.Tokenizer.from_file(str(original))
    backend.add_special_tokens(markers_in(source))
    backend.save(str(folder / "tokenizer.json"))
    shutil.copy(original.with_name("tokenizer_config.json"), folder)
    (folder / "config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    return str(folder)


def measure(model, options):
    assets = Assets(EngineConfig(model=model), FrontendConfig())
    info = EngineInfo("cpu", "float32", assets.tokenizer.size, max_model_len=2**20, kv_cache_tokens=2**20)
    input_processor = InputProcessor(assets, info, seed=0)
    gc.freeze()  # as the server does
    gc.set_threshold(20_000)
    time_turns(input_processor, options.tokens)
    for tool_choice in ("required", "auto") if options.masks and assets.chat_format.tools else ():
        time_masks(input_processor, tool_choice)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3-8B")
    parser.add_argument("--chat-template", type=Path, nargs="+", default=[])
    parser.add_argument("--tokens", type=int, default=60_000)
    parser.add_argument("--masks", action="store_true", help="time the token masks too")
    options = parser.parse_args()
    if not options.chat_template:
        measure(options.model, options)
    for template in options.chat_template:
        print(f"{template.stem:24}", end="")
        with TemporaryDirectory() as folder:
            measure(with_template(options.model, template, Path(folder)), options)


if __name__ == "__main__":
    main()
