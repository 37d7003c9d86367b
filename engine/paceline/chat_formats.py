"""All that a plugin may import to add a format of tool calls or reasoning (docs/tools.md).

Front ends load these plugins, so unlike `paceline.plugins` this module does not import torch.
"""

from paceline.frontend.chat.formats.arguments.base import JsonArguments
from paceline.frontend.chat.formats.arguments.literal import LiteralArguments
from paceline.frontend.chat.formats.arguments.tagged import TaggedArguments
from paceline.frontend.chat.formats.calls import JsonCall, NamedCall
from paceline.frontend.chat.formats.reply import ReasoningFormat
from paceline.frontend.chat.formats.tools import ToolFormat

__all__ = [
    "JsonArguments",
    "JsonCall",
    "LiteralArguments",
    "NamedCall",
    "ReasoningFormat",
    "TaggedArguments",
    "ToolFormat",
]
