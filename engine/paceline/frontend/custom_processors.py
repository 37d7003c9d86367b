"""Guards the Python logits processors that `LLM` takes, so that none can break a step."""

import inspect
from collections.abc import Callable
from typing import Any


def guard_processor(processor: Callable[..., Any], errors: list[BaseException]) -> Callable[..., Any]:
    """Wrap a user's logits processor, so that its error goes to `errors` and not through a step."""
    parameters = inspect.signature(processor).parameters.values()
    takes_prompt = sum(each.default is each.empty for each in parameters) == 3

    def guarded(prompt: list[int], output: list[int], logits: Any) -> Any:
        if errors:  # the call is about to end
            return logits
        token_ids = (tuple(prompt), tuple(output)) if takes_prompt else (tuple(output),)
        try:
            logits[:] = call_processor(processor, *token_ids, logits)
        except BaseException as error:
            errors.append(error)
        return logits

    return guarded


def call_processor(processor: Callable[..., Any], *arguments: Any) -> Any:
    """The only part of a step that Ctrl-C may interrupt, since the user's code might never return."""
    return processor(*arguments)
