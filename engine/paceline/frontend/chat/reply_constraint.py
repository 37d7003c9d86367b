"""The constraint on a chat reply: its format's grammar, and a check of what its parser reads."""

from dataclasses import dataclass

from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.formats.reply import ChatFormat
from paceline.frontend.chat.reader import ReplyRules
from paceline.frontend.chat.reply_parser import ReplyParser
from paceline.frontend.structured_output.builder import NO_CONTROL_TOKENS, ControlTokens, GrammarBuilder
from paceline.frontend.structured_output.constraints import Constraint, JsonSchema
from paceline.frontend.structured_output.grammars import Grammars


@dataclass(frozen=True)
class ReplyConstraint(Constraint):
    format: ChatFormat
    rules: ReplyRules

    @property
    def always_check(self) -> bool:  # type: ignore[override]
        answer = self.rules.answer
        return bool(answer and answer.always_check) or any(tool.strict for tool in self.rules.tools)

    @property
    def markup(self) -> tuple[str, ...]:
        return self.format.markup(self.rules) + (self.rules.answer.markup if self.rules.answer else ())

    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars:
        builder = GrammarBuilder(tokens)
        return builder.build(self.format.grammar(builder, self.rules))

    def find_violation(self, text: str) -> str | None:
        """Judge the reply as its parser will give it to the user."""
        message = as_message(ReplyParser(self.format, self.rules).feed(text, last=True))
        schemas = {tool.name: JsonSchema(tool.schema_json) for tool in self.rules.tools if tool.strict}
        calls = [call["function"] for call in message.get("tool_calls", [])]
        for call in calls:
            if (schema := schemas.get(call["name"])) and (
                violation := schema.find_violation(call["arguments"])
            ):
                return f"in the arguments of {call['name']}, {violation}"
        if calls:
            return None
        if self.rules.must_call:
            return "it holds no tool call"
        return self.rules.answer.find_violation(message["content"] or "") if self.rules.answer else None
