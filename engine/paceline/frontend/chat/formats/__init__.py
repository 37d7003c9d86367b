"""How models write reasoning, text and tool calls. One description gives both a parser and a grammar."""
