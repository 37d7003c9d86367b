"""A stand-in for the engine core that generates what a test tells it to, and a server around it in threads.

Run as a program, this is the `paceline` command on that engine.
"""

import asyncio
import json
import tempfile
import threading
import time
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from paceline import cli
from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.options import split_options
from paceline.frontend.settings import FrontendConfig
from paceline.ipc.engine_proc import EngineCoreProc
from paceline.ipc.link import Link
from paceline.messages import EngineInfo, EngineStats, Started, StepOutput, TokenLogprobs
from paceline.server.http import http_server, listen
from paceline.server.metrics import shared_cells
from paceline.server.service import open_service
from paceline.server.settings import ServerConfig
from paceline.server.store import SharedStore

VOCAB, CONTEXT = 512, 128
BOS, EOS, OTHER_EOS = 1, 2, 7
CRASH = 510  # as a whole prompt, ends the engine
FAIL = 509  # as a whole prompt, fails that request after its first token
FAILURE = "The grammar gave up."
SPECIAL = ["<pad>", "<s>", "</s>", "<3>", "<4>", "<5>", "<6>", "<end>"]
WORDS = ["one", "ĠEN", "ing"]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ greeting }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# Writes reasoning and calls in the commonest format, which the server has to recognise.
AGENT_TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ '\\n' }}"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "{{ '\\n' }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def tool_call(name, arguments):
    """A call as `AGENT_TEMPLATE` writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_tokenizer(folder, *, add_bos=True, template=TEMPLATE, generation=None, special=()):
    """Write a tokenizer with a token for each byte and for a few words. The model has more tokens."""
    vocab = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(vocab)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *special])
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    generation = {"eos_token_id": [EOS, OTHER_EOS]} | (generation or {})
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return tokenizer


def scores(token, count):
    others = [(token + place) % 256 for place in range(1, count)]
    return TokenLogprobs(
        -token / 512, 1, [token, *others][:count], [-token / 512 - at for at in range(count)]
    )


def pooled(prompt, size):
    return [float(sum(prompt[start::size])) for start in range(size)]


class ScriptedEngine:
    """Gives every request the tokens of `script` (a list, or a function of the request), repeated."""

    has_peer = False

    def __init__(self, context=CONTEXT, vocab=VOCAB, **info):
        self.info = EngineInfo(
            device="cpu",
            dtype="float32",
            vocab_size=vocab,
            max_model_len=context,
            kv_cache_tokens=4096,
            **info,
        )
        self.open = {}
        self.reset()

    def reset(self):
        self.script, self.per_step, self.step_seconds = list(range(72, 98)), 1, 0.0
        self.stall_after = None  # a request waits for good once it has this many tokens
        self.added, self.calls = [], Counter()

    @property
    def busy(self):
        return bool(self.open)

    @property
    def request_ids(self):
        return self.open.keys()

    def finish_steps(self, output):
        """No step is ever in flight."""

    def add(self, request):
        assert request.prompt and request.max_tokens >= 1
        assert len(request.prompt) + request.max_tokens <= self.info.max_model_len + 1
        self.added.append(request)
        self.open[request.id] = [request, 0]

    def abort(self, id):
        self.open.pop(id, None)

    def step(self):
        time.sleep(self.step_seconds)
        output = StepOutput()
        for id, state in list(self.open.items()):
            for _ in range(self.per_step):
                if id in self.open and state[1] != self.stall_after:
                    self._advance(output, *state)
                    state[1] += 1
        if not output.ids:
            time.sleep(0.001)
        return output

    def _advance(self, output, request, done):
        if request.prompt == [CRASH]:
            raise RuntimeError("the step failed")
        if request.prompt == [FAIL] and done:
            output.finished[request.id], output.errors[request.id] = "error", FAILURE
            del self.open[request.id]
            return
        script = self.script(request) if callable(self.script) else self.script
        token, sampling = script[done % len(script)], request.sampling
        if not done:
            count = sampling.prompt_logprobs
            prompt_scores = None if count is None else [scores(id, count) for id in request.prompt[1:]]
            output.started[request.id] = Started(len(request.prompt) // 16 * 16, prompt_scores)
        if sampling.logprobs is not None:
            output.logprobs[len(output.tokens)] = scores(token, sampling.logprobs)
        if request.pooling:
            output.vectors[request.id] = array("f", pooled(request.prompt, self.info.vector_size)).tobytes()
        output.ids.append(request.id)
        output.tokens.append(token)
        if token in request.stop_token_ids or done + 1 == request.max_tokens:
            output.finished[request.id] = "stop" if token in request.stop_token_ids else "length"
            del self.open[request.id]

    def stats(self):
        return EngineStats(
            running=len(self.open),
            waiting=0,
            used_blocks=len(self.open),
            total_blocks=256,
            steps=0,
            preemptions=0,
            prefix_queried_tokens=0,
            prefix_hit_tokens=0,
        )

    def reset_prefix_cache(self):
        self.calls["reset_prefix_cache"] += 1

    def start_profile(self):
        self.calls["profiles"] += 1

    def stop_profile(self, path):
        if not self.calls["profiles"]:
            raise RuntimeError("no profile is running")
        Path(path).write_text("{}")


class LoRAEngine(ScriptedEngine):
    """Takes adapters for the tiny models' `q_proj`. With one, it repeats a token set by its size."""

    def __init__(self):
        super().__init__(adaptable={f"layers.{index}.self_attn.q_proj": (96, 96) for index in range(3)})
        self.sizes = {}
        self.script = lambda request: [self.sizes[request.adapter] % 499]

    def load_adapter(self, adapter, *kept):
        self.sizes = {key: self.sizes[key] for key in kept} | {adapter.key: len(adapter.tensors)}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def abort_after(server, num_tokens, ask):
    """Call `ask`, abort its request from the server's side after that many tokens, and return the result."""
    server.loop.stall_after = num_tokens
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(ask)
        wait_until(lambda: any(done == num_tokens for _, done in list(server.loop.open.values())))
        time.sleep(0.02)  # for a stream to send those tokens
        server.fetch("/abort_requests", b"")
        return result.result()


@contextmanager
def threaded_server(loop, folder, **options):
    """The real link, application and HTTP server around `loop`. Yields the server's URL."""
    options = {"model": str(folder), "served_model_name": ["tiny"]} | options
    engine, frontend, config = split_options(options, EngineConfig, FrontendConfig, ServerConfig)
    input_processor = InputProcessor(Assets(engine, frontend), loop.info, engine.seed or 0)
    sockets, servers = listen("127.0.0.1", 0, 1), []

    store = SharedStore(config.response_store_bytes, config.response_store_seconds)

    async def serve():
        async with open_service(
            config, input_processor, engine.model, Link(private), shared_cells(1), store
        ) as service:
            servers.append(http_server(service))
            await servers[0].serve(sockets)

    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        engine_proc = EngineCoreProc(loop, Link(private))
        threads = [
            threading.Thread(target=run, daemon=True)
            for run in (engine_proc.run, lambda: asyncio.run(serve()))
        ]
        for thread in threads:
            thread.start()
        wait_until(lambda: servers)
        try:
            yield f"{'https' if config.ssl_certfile else 'http'}://127.0.0.1:{sockets[0].getsockname()[1]}"
        finally:
            servers[0].should_exit = True
            threads[1].join()
            engine_proc.stop()
            threads[0].join()


def start_scripted(config):
    if config.max_model_len == 1:
        raise ConfigError("max_model_len 1 is too short")
    info = {"task": "embed", "vector_size": 2} if config.runner == "pooling" else {}
    info["vocab"] = config.hf_overrides.get("vocab_size", VOCAB)
    loop = LoRAEngine() if config.enable_lora else ScriptedEngine(config.max_model_len or CONTEXT, **info)
    loop.step_seconds = 0.005
    return loop


if __name__ == "__main__":
    cli.main(start=start_scripted)
