"""The `tool_calls` test, and the scoring of tool calls in lm-eval tasks."""
