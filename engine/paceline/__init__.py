"""A fast LLM inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.version import __version__ as __version__

# ruff: noqa: F401 (these are for type checkers; `__getattr__` imports the real ones)
if TYPE_CHECKING:
    from paceline.async_llm import AsyncLLM
    from paceline.frontend.arguments import TextPrompt, TokensPrompt
    from paceline.frontend.beam_search import BeamSearchParams
    from paceline.frontend.lora import LoRARequest
    from paceline.frontend.outputs import (
        CompletionOutput,
        GenerationError,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
    )
    from paceline.frontend.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
    from paceline.frontend.pooling import PoolingParams
    from paceline.llm import LLM
    from paceline.weight_sender import WeightSender

_EXPORTS = {
    "frontend.lora": ["LoRARequest"],
    "frontend.arguments": ["TextPrompt", "TokensPrompt"],
    "async_llm": ["AsyncLLM"],
    "frontend.beam_search": ["BeamSearchParams"],
    "frontend.outputs": [
        "CompletionOutput",
        "GenerationError",
        "Logprob",
        "PoolingRequestOutput",
        "RequestOutput",
    ],
    "frontend.params": ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"],
    "frontend.pooling": ["PoolingParams"],
    "llm": ["LLM"],
    "weight_sender": ["WeightSender"],
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    # Lazy, so that the server can start its engine process before it imports anything else.
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"paceline.{module}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")
