"""The soak's mix of requests, drawn at random from a seed."""

import string
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, get_args

from ci.soak.cases import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    EMBEDDINGS,
    MAX_BODY_BYTES,
    MESSAGES,
    RESPONSES,
    SERVED_ADAPTERS,
    SPARE_ADAPTER,
    Case,
    Json,
    closed_object,
)
from ci.soak.turns import CALLS_PATTERN, ToolChoice, Turn, picture
from ci.soak.wire import http_request

CHAT_APIS = (CHAT, RESPONSES, MESSAGES)
PROBES, PICTURES = 12, 40


class Mix:
    def __init__(self, seed: str, engine: Json, adapters: dict[str, str]) -> None:
        """`engine` is the server's /version, and `adapters` maps each adapter's name to its path."""
        self.random, self._engine, self._adapters = Random(seed), engine, adapters
        self._vocab_size, self._takes_images = engine["vocab_size"], engine["media"] == "image"

    def kinds(self) -> dict[Callable[[], Case], float]:
        """Return the function that makes each kind of request, with its weight in the mix."""
        return {
            self.completion: 6,
            self.chat: 4,
            self.bulky: 0.5,
            self.turn: 4,
            self.scoring: 2,
            self.structured: 2,
            self.tools: 5,
            self.probe: 4,
            self.beam_round: 1,
            self.tokenize: 1,
            self.query: 1,
            self.adapter_change: 1 if self._adapters else 0,
            self.invalid: 4,
        }

    def draw(self) -> Case:
        kinds = self.kinds()
        return self.random.choices(list(kinds), list(kinds.values()))[0]()

    def minimal(self, sequences: int) -> Case:
        """Return the cheapest request that opens this many sequences. A full queue may refuse it."""
        body = {"prompt": [self._id()], "max_tokens": 2, "n": sequences, "stream": self._chance(0.5)}
        body["stream_options"] = {"include_usage": True} if body["stream"] else None
        return Case("minimal", COMPLETIONS, body, (200, 429))

    def full_context(self) -> Case:
        """Return a request whose fresh prompt is nearly as long as the context."""
        prompt = [self._id() for _ in range(CONTEXT - 2)]
        return Case("full context", COMPLETIONS, {"prompt": prompt, "max_tokens": 1})

    def completion(self) -> Case:
        prompt = self.random.choice([self._ids, self._text])
        prompts = [prompt(), prompt()] if self._chance(0.1) else prompt()
        body = {"prompt": prompts, **self._options()} | self._some(logprobs=self.random.randrange(21))
        return Case("completion", COMPLETIONS, body)

    def chat(self) -> Case:
        body = {"messages": self._messages(), **self._options()}
        if self._chance(0.2):
            body |= {"logprobs": True, "top_logprobs": self.random.randrange(21)}
        return Case("chat", CHAT, body)

    def bulky(self) -> Case:
        """A stream of some 600 kB, which backs up into the server if it is not read."""
        body = {"messages": self._messages(), "n": 4, "max_tokens": 100, "logprobs": True, "top_logprobs": 20}
        return Case("bulky", CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})

    def turn(self) -> Case:
        """A question on any chat API, with images if the model takes them."""
        return self._on_any_api("turn", Turn(self._text(), self._images(), self._length(200)))

    def scoring(self) -> Case:
        top = self.random.randrange(6)
        asked = self.random.choice([{"echo": True, "logprobs": top}, {"prompt_logprobs": top}])
        body = self._model() | asked | {"prompt": self._ids(), "max_tokens": self.random.choice([0, 1, 8])}
        return Case("scoring", COMPLETIONS, body)

    def structured(self) -> Case:
        size = self.random.randrange(1, 30)
        schema = closed_object(ok={"type": "boolean"}, size={"const": size})
        asked, pattern = self.random.choice(
            [
                ({"regex": f"( [a-z]{{1,3}}){{{size}}}[0-9]"}, f"( [a-z]{{1,3}}){{{size}}}[0-9]"),
                ({"choice": ["yes", "no", f"é{size}"]}, f"yes|no|é{size}"),
                ({"grammar": f'root ::= "a{size}" ("b" | "c")+'}, f"a{size}[bc]+"),
                ({"json": schema}, rf'\{{"ok": ?(true|false),\s*"size": ?{size}\}}'),
            ]
        )
        body = self._plain() | {"structured_outputs": asked, "max_tokens": 100}
        if self._chance(0.5):
            return Case("structured", CHAT, body | {"messages": self._messages()}, pattern=pattern)
        return Case("structured", COMPLETIONS, body | {"prompt": self._ids()}, pattern=pattern)

    def tools(self) -> Case:
        choice = self.random.choice(get_args(ToolChoice))
        result = self._word() if self._chance(0.5) else None
        turn = Turn(self._text(), self._images(), 100, choice, result)
        return self._on_any_api("tools", turn, None if choice in ("auto", "none") else CALLS_PATTERN)

    def probe(self) -> Case:
        return self.probes([self.random.randrange(PROBES)])[0]

    def probes(self, numbers: Sequence[int] = range(PROBES)) -> list[Case]:
        """Greedy or seeded requests, whose answers must not depend on what else is running."""
        cases = []
        for number in numbers:
            fixed = Mix(f"probe {number}", self._engine, self._adapters)
            body = fixed._model() | fixed._logits_processors() | {"max_tokens": 48, "return_token_ids": True}
            body |= {"temperature": number % 2, "seed": 1}
            if number % 3:
                cases.append(Case("probe", COMPLETIONS, body | {"prompt": fixed._ids(), "logprobs": 1}))
            else:
                body |= Turn(fixed._text(), fixed._images(chance=1), 48).body(CHAT)
                cases.append(Case("probe", CHAT, body | {"logprobs": True, "top_logprobs": 1}))
        return cases

    def beam_round(self) -> Case:
        """One round of `LLM.beam_search`, which has no route of its own."""
        stem = self._ids()
        body = {"prompt": [[*stem, self._id()] for _ in range(4)], "max_tokens": 1, "logprobs": 8}
        return Case("beam round", COMPLETIONS, body)

    def tokenize(self) -> Case:
        if self._chance(0.5):
            return Case("tokenize", "/detokenize", {"tokens": self._ids()})
        long = self._text() * self.random.choice([1, 30])
        body: Json = {"prompt": long} if self._chance(0.5) else {"messages": self._messages()}
        return Case("tokenize", "/tokenize", body)

    def query(self) -> Case:
        path = self.random.choice(["/health", "/metrics", "/version", "/v1/models"])
        method, path = ("POST", "/reset_prefix_cache") if self._chance(0.02) else ("GET", path)
        return Case("query", path, {}, raw=http_request(method, path))

    def adapter_change(self) -> Case:
        if self._chance(0.8):
            body = {"model": SPARE_ADAPTER, "prompt": self._ids(), "max_tokens": self._length(100)}
            # A 409 says that another client changed the adapter while the request was on its way.
            return Case("adapter change", COMPLETIONS, body, (200, 404, 409))
        if self._chance(0.3):
            return Case("adapter change", "/v1/unload_lora_adapter", {"lora_name": SPARE_ADAPTER}, (200, 404))
        paths = list(self._adapters.values())[SERVED_ADAPTERS:]
        body = {"lora_name": SPARE_ADAPTER, "lora_path": self.random.choice(paths)}
        return Case("adapter change", "/v1/load_lora_adapter", body | {"load_inplace": True})

    def invalid(self) -> Case:
        if self._chance(0.3):
            raw, status = self.random.choice(_BAD_REQUESTS)
            return Case("invalid", "", {}, (status,), raw=raw)
        if self._chance(0.1):
            path, broken = self.random.choice(CHAT_APIS), Turn("a", ["AAAA"], 1)
            return Case("invalid", path, broken.body(path), (400,))
        wrong = self.random.choice([*_BAD_FIELDS, {"logit_bias": {self._vocab_size: 1}}])
        case = self.random.choice([self.completion, self.chat])()
        return Case("invalid", case.path, case.body | wrong, (404 if "model" in wrong else 400,))

    def _on_any_api(self, kind: str, turn: Turn, pattern: str | None = None) -> Case:
        path = self.random.choice(CHAT_APIS)
        body = self._plain() if path == CHAT else self._model() | {"stream": self._chance(0.5)}
        if self._chance(0.3):  # random weights would think until their tokens ran out
            budget = self.random.randrange(20)
            thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": budget}
            body |= (
                {"thinking": {"type": "enabled", "budget_tokens": budget}} if path == MESSAGES else thinking
            )
        return Case(kind, path, body | turn.body(path), pattern=pattern)

    def _images(self, chance: float = 0.5) -> list[str]:
        count = self.random.randint(1, 2) if self._takes_images and self._chance(chance) else 0
        return [picture(self.random.randrange(PICTURES)) for _ in range(count)]

    def _options(self) -> Json:
        random, length = self.random, self._length(300)
        some = self._some(
            seed=random.randrange(2**63),
            top_k=random.randrange(1, 50),
            top_p=random.uniform(0.1, 1),
            min_p=random.uniform(0, 0.5),
            stop=[self._word()[: random.randrange(2, 4)], "é"],
            stop_token_ids=[self._id() for _ in range(20)],
            ignore_eos=True,
            min_tokens=random.randint(0, length),
            priority=random.randrange(-2, 1),  # a higher number would rightly wait out the whole round
            cache_salt=random.choice("ab"),
            return_token_ids=True,
        )
        return self._plain() | some | self._logits_processors() | {"max_tokens": length}

    def _plain(self) -> Json:
        body = self._model() | self._some(n=self.random.randrange(2, 5))
        if self._chance(0.5):
            body |= {"stream": True, "stream_options": {"include_usage": self._chance(0.7)}}
        return body | {"temperature": self.random.choice([0, 0.7, 1.5])}

    def _logits_processors(self) -> Json:
        if self._chance(0.7):  # many steps must have none, so that plain sampling runs too
            return {}
        random = self.random
        return self._some(
            repetition_penalty=random.uniform(0.5, 2),
            frequency_penalty=random.uniform(-2, 2),
            presence_penalty=random.uniform(-2, 2),
            logit_bias={self._id(): random.uniform(-100, 100) for _ in range(5)},
            bad_words=[self._word() + self._word()],
            allowed_token_ids=[self._id() for _ in range(3)],  # the output repeats, so drafts are accepted
        )

    def _model(self) -> Json:
        names = list(self._adapters)[:SERVED_ADAPTERS]
        return self._some(model=self.random.choice(names)) if names else {}

    def _ids(self) -> list[int]:
        """Return a prompt. Half begin with one of a few prefixes, which together overflow the KV cache."""
        shared = Random(self.random.randrange(8)).choices(range(2, self._vocab_size), k=300)
        return (shared if self._chance(0.5) else []) + [self._id() for _ in range(self._length(400))]

    def _text(self) -> str:
        shared = f" a{self.random.choice('bcd')}" * 200 if self._chance(0.5) else ""
        return shared + "".join(self._word() for _ in range(self._length(100))) + self.random.choice(".é字🙂")

    def _messages(self) -> list[Json]:
        earlier = [{"role": role, "content": self._word()} for role in ("system", "user", "assistant")]
        return [*earlier[: self.random.choice([0, 1, 3])], {"role": "user", "content": self._text()}]

    def _word(self) -> str:
        return " " + "".join(self.random.choices(string.ascii_lowercase, k=2))

    def _id(self) -> int:
        return self.random.randrange(2, self._vocab_size)

    def _length(self, most: int) -> int:
        return round(most ** self.random.random())

    def _chance(self, share: float) -> bool:
        return self.random.random() < share

    def _some(self, **fields: Any) -> Json:
        return {name: value for name, value in fields.items() if self._chance(0.25)}


class PoolingMix(Mix):
    """For a server that embeds."""

    def kinds(self) -> dict[Callable[[], Case], float]:
        return {self.embedding: 6, self.ranking: 2, self.tokenize: 1, self.query: 1, self.invalid: 2}

    def minimal(self, sequences: int) -> Case:
        return Case("minimal", EMBEDDINGS, {"input": [[self._id()]] * sequences}, (200, 429))

    def embedding(self) -> Case:
        inputs = [self.random.choice([self._ids, self._text])() for _ in range(self._length(4))]
        body = self._some(use_activation=False, truncate_prompt_tokens=50, cache_salt="a", priority=-1)
        return Case("embedding", EMBEDDINGS, body | {"input": inputs})

    def ranking(self) -> Case:
        documents = [self._text() for _ in range(self._length(4))]
        return Case("ranking", "/v1/rerank", {"query": self._text(), "documents": documents})

    def invalid(self) -> Case:
        wrong: Any = self.random.choice([[], [[-1]], [2] * (CONTEXT + 1), None, {}])
        return Case("invalid", self.random.choice([EMBEDDINGS, COMPLETIONS]), {"input": wrong}, (400,))


_BAD_FIELDS: list[Json] = [
    {"model": "absent"},
    {"prompt": [], "messages": []},
    {"prompt": [-1], "messages": [{"role": "user", "content": 5}]},
    {"prompt": None, "messages": "hi"},
    {"max_tokens": CONTEXT},
    {"max_tokens": -1},
    {"max_tokens": 2**70},
    {"min_tokens": CONTEXT},
    {"n": 0},
    {"n": 1025},
    {"temperature": -1},
    {"temperature": "hot"},
    {"temperature": float("nan")},
    {"top_p": 2},
    {"repetition_penalty": 0},
    {"stop": ["a"] * 65},
    {"stop": "\ud800"},
    {"logprobs": 21, "top_logprobs": 21},
    {"stream": True, "prompt_logprobs": 1},
    {"use_beam_search": True},
    {"structured_outputs": {"regex": "("}},
    {"structured_outputs": {"json": {"type": "nothing"}}},
    {"structured_outputs": {"grammar": "root ::= absent"}},
]
_BAD_REQUESTS = [
    (http_request("POST", COMPLETIONS), 400),
    (http_request("POST", COMPLETIONS, b'{"prompt": "a'), 400),
    (http_request("POST", COMPLETIONS, b'{"prompt": "\xff"}'), 400),
    (http_request("POST", CHAT, b'{"messages": [{"a": ' + b"[" * 50_000), 400),
    (http_request("POST", EMBEDDINGS, b'{"input": "a"}'), 400),
    (http_request("POST", "/v1/audio/transcriptions", b"a"), 400),
    (http_request("POST", "/detokenize", b'{"tokens": [-1]}'), 400),
    (http_request("POST", RESPONSES, b'{"input": "a", "previous_response_id": "b"}'), 400),
    (http_request("GET", f"{RESPONSES}/absent"), 404),
    (http_request("GET", "/absent"), 404),
    (http_request("GET", COMPLETIONS), 405),
    (http_request("POST", COMPLETIONS, b" " * (MAX_BODY_BYTES + 1)), 413),
    (b"NOT HTTP\r\n\r\n", 400),
]
