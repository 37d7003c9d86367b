"""An lm-eval model that sends its requests to a running server.

lm-eval's own `local-completions` silently truncates a long question, does not cut a reply at its stop
strings, and keeps neither finish reasons nor token counts. It therefore cannot show that two servers
were asked the same thing.
"""

import base64
import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from paceline_bench.accuracy.completions import (
    Unsupported,
    complete,
    in_parallel,
    prompt_logprobs,
    require_prompt_logprobs,
)
from paceline_bench.accuracy.tool_calls import targets
from paceline_bench.checkpoints.locate import load_transformers_tokenizer
from paceline_bench.engines.server import Server
from paceline_bench.errors import REFUSALS, BadInput, ServerError
from paceline_bench.suite.accuracy import AccuracyTest

LM_EVAL_MAX_TOKENS = 256
MAX_STOP_STRINGS = 4  # OpenAI's limit


class ReplyInfo(NamedTuple):
    """What lm-eval does not keep about the reply to one question."""

    truncated: bool
    """Whether the reply reached `max_tokens` before a stop string."""
    max_tokens: int
    sent_tokens: int | None
    """The prompt's length by our tokenizer; None on the chat route, where the server builds the prompt."""
    counted_tokens: int | None
    """The prompt's length in the server's `usage`."""
    text_with_calls: str | None
    """The whole reply, if it held tool calls."""


class ServerModel(TemplateLM):
    MULTIMODAL = True
    tokenizer_name = ""  # lm-eval needs it as a key of its request cache, which we never use.

    def __init__(
        self, test: AccuracyTest, server: Server, chat_route: bool, target_of: Callable[[Instance], str]
    ) -> None:
        super().__init__()
        self.test, self.server, self.chat_route, self.target_of = test, server, chat_route, target_of
        self.tokenizer: Any = None if chat_route else load_transformers_tokenizer(server.model)
        self.replies: dict[tuple[str, int], ReplyInfo] = {}
        """By task name and document id."""

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            has_bos = self.tokenizer.bos_token and string.startswith(self.tokenizer.bos_token)
            add_special_tokens = not has_bos and self.test.add_bos_token
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if self.chat_route:  # lm-eval wants a string, so `_generate` gets the messages as JSON.
            return json.dumps(chat_history, ensure_ascii=False)
        if not self.tokenizer.chat_template:
            raise BadInput(f"apply_chat_template is set, but {self.server.model} has no chat template")
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return in_parallel(self._generate, enumerate(requests), self.test.concurrency)

    def _generate(self, numbered: tuple[int, Instance]) -> str:
        number, request = numbered
        context, settings, *media = request.args
        options = dict(normalize_gen_kwargs(settings, LM_EVAL_MAX_TOKENS))
        stops, max_tokens = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        del options["do_sample"]
        body = {"temperature": 0, "max_tokens": max_tokens, **options}
        if body["temperature"]:
            body.setdefault("seed", self.test.seed + number)
        if stops:
            body["stop"] = stops[:MAX_STOP_STRINGS]  # All of them are applied to the reply below.
        images = media[0].get("visual", []) if media else []
        ids = None if self.chat_route else self.tok_encode(context)
        if ids is None:
            body["messages"] = _with_images(json.loads(context), images)
        else:
            body["prompt"] = ids if self.server.capabilities.token_ids else self._as_text(context)
        try:
            choice, usage = complete(self.server, body, self.test.timeout_s)
        except ServerError as error:
            if images and error.status in REFUSALS:
                raise Unsupported(f"the server refused an image ({error})") from None
            raise ServerError(f"question {request.doc_id} of {request.task_name} failed: {error}") from None
        message = choice.get("message", {}) if self.chat_route else {"content": choice.get("text")}
        text = content = message.get("content") or message.get("refusal") or ""
        for stop in stops:
            text = text.partition(stop)[0]
        truncated = choice.get("finish_reason") == "length" and text == content
        if calls := targets.calls_in_message(message):
            text = "\n".join(filter(None, [text.strip(), targets.as_text(calls)]))
        self.replies[request.task_name, request.doc_id] = ReplyInfo(
            truncated=truncated,
            max_tokens=max_tokens,
            sent_tokens=None if ids is None else len(ids),
            counted_tokens=usage.get("prompt_tokens"),
            text_with_calls=text if calls else None,
        )
        # The task compares strings, so the calls that it expects reach it in its own spelling.
        if calls and targets.describes(target := self.target_of(request), calls):
            return target
        return text

    def _as_text(self, context: str) -> str:
        """Return the prompt without a template's BOS, if the server's tokenizer will add its own."""
        adds_bos = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
        return context.removeprefix(self.tokenizer.bos_token) if adds_bos else context

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        require_prompt_logprobs(self.server, self.eot_token_id, self.test.timeout_s)

        def score(request: tuple[Any, list[int], list[int]]) -> tuple[float, bool]:
            _, context, continuation = request
            scored = prompt_logprobs(self.server, context, continuation, self.test.timeout_s)
            is_greedy = scored.logprobs == scored.top_logprobs
            return sum(scored.logprobs), is_greedy

        return in_parallel(score, requests, self.test.concurrency)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        # A request also holds the token before its window, and one that is generated.
        width = self.test.max_length - 2
        windows = [
            (index, *make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, width, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for (index, *_), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals


def _with_images(messages: list[dict[str, Any]], images: list[Any]) -> list[dict[str, Any]]:
    """Put the images in front of the last question, and remove its `<image>` placeholders."""
    if not images:
        return messages
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    parts: list[dict[str, Any]] = []
    for image in images:
        image.convert("RGB").save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    parts.append({"type": "text", "text": messages[last]["content"].replace("<image>", "")})
    messages[last]["content"] = parts
    return messages
