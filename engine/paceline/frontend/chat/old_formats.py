"""How models mark their reasoning and their tool calls. The names are vLLM's parser names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    start: str
    end: str


@dataclass(frozen=True)
class ToolFormat:
    """Tool calls between `start` and `end`: JSON objects with a name and arguments, in a row or in a list."""

    start: str
    end: str = ""
    marker_optional: bool = False  # calls that open the reply need no marker
    name_first: bool = False  # a call may also be written name{arguments}, or name[ARGS]{arguments}
    id_prefix: str = "call_"
    id_length: int = 24


_THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "deepseek_r1": _THINK,
    "qwen3": _THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}

TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>"),
    "llama3_json": ToolFormat("<|python_tag|>", marker_optional=True),
    # Mistral's templates accept only ids of nine letters and digits.
    "mistral": ToolFormat("[TOOL_CALLS]", name_first=True, id_prefix="", id_length=9),
}
ARGUMENTS_MARKER = "[ARGS]"
