"""paceline as an lm-eval model. Importing this module registers it under the name `paceline`.

`python -m paceline.lm_eval_model` runs lm-eval's own command line with that name registered.
"""

from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from paceline.frontend.params import SamplingParams
from paceline.llm import LLM


@register_model("paceline")
class PacelineLM(TemplateLM):
    """`options` are those of `LLM`. The engine batches by itself, so `batch_size` has no effect."""

    def __init__(
        self,
        pretrained: str,
        max_gen_toks: int = 256,
        add_bos_token: bool = True,
        think_end_token: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # lm-eval's command line says "cuda:0" unless told otherwise, on any machine.
        self.llm = LLM(pretrained, device="cpu" if device == "cpu" else "auto", **options)
        self.tokenizer: Any = self.llm.get_tokenizer()
        self._name, self._max_gen_toks = pretrained, max_gen_toks
        self._add_bos, self._think_end = add_bos_token, think_end_token

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def max_length(self) -> int:
        return self.llm.max_model_len

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos and not string.startswith(self.tokenizer.bos_token or ())
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        turn = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **turn)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, params, stops = [], [], []
        for context, settings in (request.args for request in requests):
            options = {"temperature": 0, **normalize_gen_kwargs(settings, self._max_gen_toks)}
            del options["do_sample"]
            stops.append([stop for stop in options.pop("until") if stop])
            # A stop string may occur while a model thinks; it then applies only to the answer.
            stop = None if self._think_end else stops[-1]
            params.append(SamplingParams(max_tokens=options.pop("max_gen_toks"), stop=stop, **options))
            prompts.append(self.tok_encode(context))
            # LLM would cut the answer short at the end of the context, and silently lower the score.
            if (needed := len(prompts[-1]) + (params[-1].max_tokens or 0)) > self.max_length:
                raise ValueError(
                    f"A question and max_gen_toks need {needed} tokens; max_model_len is {self.max_length}."
                )
        texts = []
        for request, output, stop in zip(
            requests, self.llm.generate(prompts, params, use_tqdm=not disable_tqdm), stops, strict=True
        ):
            texts.append(postprocess_generated_text(output.outputs[0].text, stop, self._think_end))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        prompts = [context + tokens for _, context, tokens in requests]
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=1)
        results = []
        for (key, context, tokens), output in zip(
            requests, self.llm.generate(prompts, params, use_tqdm=not disable_tqdm), strict=True
        ):
            tables: list[Any] = (output.prompt_logprobs or [])[len(context) :]
            chosen = [table[token] for table, token in zip(tables, tokens, strict=True)]
            results.append((sum(each.logprob for each in chosen), all(each.rank == 1 for each in chosen)))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        request_indices, windows = [], []
        for index, request in enumerate(requests):
            # Leave room for the token before the window, and for the one token that is generated.
            tokens, width = self.tok_encode(request.args[0]), self.max_length - 2
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, width, context_len=1):
                request_indices.append(index)
                windows.append((None, *make_disjoint_window(window)))
        scored = self._loglikelihood_tokens(windows, disable_tqdm)
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(request_indices, scored, strict=True):
            totals[index] += logprob
        return totals


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
