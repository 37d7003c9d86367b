"""How models write reasoning, text and tool calls. One description gives both a parser and a grammar."""

from paceline.frontend.chat.old_formats import REASONING_FORMATS, TOOL_FORMATS  # noqa: F401
