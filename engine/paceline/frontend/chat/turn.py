"""Turns a conversation into the model's next turn: a prompt, a constraint, and a parser for each choice."""

from dataclasses import dataclass, replace

from paceline.frontend.chat.conversation import Conversation, Function
from paceline.frontend.chat.formats.catalog import BARE_CALL, BARE_CALL_LIST
from paceline.frontend.chat.formats.reply import ChatFormat
from paceline.frontend.chat.messages import media_in, text_in
from paceline.frontend.chat.reader import ReplyRules, Tool
from paceline.frontend.chat.reply_constraint import ReplyConstraint
from paceline.frontend.chat.reply_parser import ReplyParser
from paceline.frontend.chat.template import Dialect
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.multimodal.prompts import MultiModalData
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.structured_output.constraints import Constraint, constraint_from_params, encode_json
from paceline.frontend.structured_output.json_schema import close_arguments

MAX_STRICT_TOOLS_BYTES = 512 * 1024


@dataclass
class Turn:
    prompt: str
    sequences: list[Sequence]
    parsers: list[ReplyParser]  # one for each sequence
    markup: tuple[str, ...]  # the fixed text that the parsers look for
    names_a_tool: bool  # the request said which tool to call

    @property
    def is_plain_text(self) -> bool:
        """Whether the parsers would pass all of a reply on as text."""
        return not self.markup


def render_prompt(input_processor: InputProcessor, conversation: Conversation) -> str:
    """Return the text of the prompt, as the chat template writes it."""
    conversation.callable_functions()  # raises for bad tools
    return _render(input_processor, conversation)


def admit_conversation(
    input_processor: InputProcessor,
    conversation: Conversation,
    params: SamplingParams,
    *,
    add_special_tokens: bool = False,  # the template writes them
    priority: int = 0,
    cache_salt: str | None = None,
    clip_output: bool = False,
) -> Turn:
    """Validate a conversation, and return the sequences that answer it."""
    functions = conversation.callable_functions()
    prompt = _render(input_processor, conversation)
    dialect = find_dialect(input_processor, conversation)
    format = _format_for(conversation, dialect) if functions else dialect.format
    rules = _rules(conversation, params, format, prompt, functions)
    if _thinking_is_off(input_processor, conversation):
        # Not every template closes the thought when it is told to, and then a grammar does.
        if rules.thinking_budget is None and not rules.is_free:
            rules = replace(rules, thinking_budget=0)
    # A reply that may not end, such as a benchmark's from random weights, would be held back to its limit.
    elif rules.thought == "optional" and dialect.expects_thought(prompt) and not params.ignore_eos:
        rules = replace(rules, thought="expected")
    markup = format.markup(rules)
    constraint: Constraint | None = rules.answer
    if rules.tools or (format.reasoning and (rules.answer or rules.thinking_budget is not None)):
        constraint = ReplyConstraint(format, rules)
    sequences = input_processor.admit(
        [prompt],
        params,
        add_special_tokens=add_special_tokens,
        priority=priority,
        cache_salt=cache_salt,
        constraint=constraint,
        markup=markup,
        clip_output=clip_output,
        mm_data=multi_modal_data(conversation),
        generation_prompt=dialect.generation_prompt(prompt),
    )
    ids = {str(call.get("id")) for each in conversation.messages for call in each.get("tool_calls") or ()}
    parsers = [ReplyParser(format, rules, ids) for _ in sequences]
    return Turn(prompt, sequences, parsers, markup, names_a_tool=isinstance(conversation.tool_choice, dict))


def multi_modal_data(conversation: Conversation) -> MultiModalData:
    data = {modality: media_in(conversation.messages, modality) for modality in ("image", "video")}
    return MultiModalData(data["image"], data["video"], conversation.mm_processor_kwargs or {})


def find_dialect(input_processor: InputProcessor, conversation: Conversation) -> Dialect:
    template = input_processor.assets.template
    return template.dialect(bool(conversation.tools), conversation.chat_template, conversation.content_format)


def _render(input_processor: InputProcessor, conversation: Conversation) -> str:
    return input_processor.assets.template.render(
        conversation.messages,
        tools=conversation.tools,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        chat_template=conversation.chat_template,
        chat_template_kwargs=conversation.chat_template_kwargs,
        content_format=conversation.content_format,
        reasoning_effort=conversation.reasoning_effort,
    )


def _format_for(conversation: Conversation, dialect: Dialect) -> ChatFormat:
    """Return the format of a reply that may call tools."""
    if conversation.must_call:
        bare = BARE_CALL if conversation.one_call else BARE_CALL_LIST
        return dialect.format if dialect.format.tools else replace(dialect.format, tools=(bare,))
    if not dialect.shows_tools:
        raise RequestError(
            "This model's chat template has no place for tools, so the model would never see them. "
            'Use --chat-template, or a tool_choice of "required" or one tool.',
            "tools",
        )
    if not dialect.format.tools:
        raise RequestError(
            'tool_choice "auto" needs the format of this model\'s tool calls, which its chat template '
            "does not show. Name it with --tool-call-parser.",
            "tool_choice",
        )
    return dialect.format


def _rules(
    conversation: Conversation,
    params: SamplingParams,
    format: ChatFormat,
    prompt: str,
    functions: dict[str, Function],
) -> ReplyRules:
    tools = tuple(_tool(function, conversation.must_call) for function in functions.values())
    if sum(len(tool.schema_json.encode()) for tool in tools if tool.strict) > MAX_STRICT_TOOLS_BYTES:
        cause = f"The schemas of strict or forced tools may have at most {MAX_STRICT_TOOLS_BYTES} bytes."
        raise RequestError(cause, "tools")
    prefilled = (
        len(text_in(conversation.messages[-1], skip_media=True)) if conversation.continue_final_message else 0
    )
    budget = -1 if params.thinking_token_budget is None else params.thinking_token_budget
    return ReplyRules(
        thought=format.thought_after(prompt, prefilled),
        thinking_budget=int(budget) if format.reasoning and 0 <= budget < 2**31 else None,
        continues=conversation.continue_final_message,
        tools=tools,
        must_call=conversation.must_call,
        one_call=conversation.one_call,
        answer=constraint_from_params(params.structured_outputs) if params.structured_outputs else None,
    )


def _tool(function: Function, must_call: bool) -> Tool:
    schema = close_arguments(function.parameters or {"properties": {}})
    return Tool(function.name, encode_json(schema, "tools").decode(), must_call or bool(function.strict))


def _thinking_is_off(input_processor: InputProcessor, conversation: Conversation) -> bool:
    variables = input_processor.assets.config.default_chat_template_kwargs
    if conversation.reasoning_effort:
        variables = {"enable_thinking": conversation.reasoning_effort != "none"}
    return (variables | (conversation.chat_template_kwargs or {})).get("enable_thinking") is False
