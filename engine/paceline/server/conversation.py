"""Hands a request of any chat API to the front end's one conversation type, under the server's settings."""

from paceline.frontend.chat import turn
from paceline.frontend.chat.conversation import Conversation
from paceline.frontend.chat.messages import modality_of
from paceline.frontend.multimodal.prompts import MultiModalPrompt
from paceline.frontend.params import MAX_TEXT, RequestError, SamplingParams, check_size
from paceline.server.openai.schemas import ConversationRequest, Json
from paceline.server.service import Service


def admit_conversation(
    service: Service,
    body: ConversationRequest,
    messages: list[Json],
    params: SamplingParams,
    *,
    clip_output: bool = False,
) -> turn.Turn:
    """Return the sequences that answer `messages`, with a parser for each."""
    return turn.admit_conversation(
        service.input_processor,
        _conversation(service, body, messages),
        params,
        add_special_tokens=bool(body.add_special_tokens),  # off by default: the template writes them
        priority=body.priority or 0,
        cache_salt=body.cache_salt,
        clip_output=clip_output,
    )


def prompt_token_ids(
    service: Service, body: ConversationRequest, messages: list[Json], *, use_cache: bool = False
) -> list[int]:
    """Return the prompt that `admit_conversation` would send, whether or not it fits in the context.

    A request that only counts may lack its sender's `cache_salt`, so by default it leaves the cache alone.
    """
    input_processor, conversation = service.input_processor, _conversation(service, body, messages)
    text = turn.render_prompt(input_processor, conversation)
    if data := turn.multi_modal_data(conversation):
        text = MultiModalPrompt(text, data, input_processor.assets, input_processor.info).text
    check_size("messages", len(text), MAX_TEXT, "characters")
    if use_cache and not body.add_special_tokens:
        return input_processor.encode_chat(text, body.cache_salt)
    return input_processor.tokenizer.encode(text, bool(body.add_special_tokens))


def _conversation(service: Service, body: ConversationRequest, messages: list[Json]) -> Conversation:
    config = service.config
    if body.chat_template and not config.trust_request_chat_template:
        raise RequestError(
            "chat_template needs a server with --trust-request-chat-template.", "chat_template"
        )
    hide_tools = body.tool_choice == "none" and config.exclude_tools_when_tool_choice_none
    documents = {"documents": body.documents} if body.documents else {}
    return Conversation(
        messages=_move_tool_media(messages),
        tools=None if hide_tools else body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template=body.chat_template,
        chat_template_kwargs=documents | (body.chat_template_kwargs or {}),
        mm_processor_kwargs=body.mm_processor_kwargs,
    )


def _move_tool_media(messages: list[Json]) -> list[Json]:
    """Move the media of tool results to a user message after them: few templates show them in place."""
    moved: list[Json] = []
    media: list[Json] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=False):
        if message.get("role") == "tool" and isinstance(parts := message.get("content"), list):
            media += filter(_is_media, parts)
            message = message | {"content": [part for part in parts if not _is_media(part)]}
        moved.append(message)
        if media and following.get("role") != "tool":
            moved.append({"role": "user", "content": media})
            media = []
    return moved


def _is_media(part: object) -> bool:
    return modality_of(part) != "text"
