"""Replays a user's logged conversations whole: one request for each of the assistant's turns.

Each request holds the log's own earlier replies, not the server's, so every engine gets the same prompts.
"""

import json
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import MAX_TOKENS
from paceline_bench.userfiles import SURROGATE, parse_json
from paceline_bench.workloads import conversations
from paceline_bench.workloads.conversations import Message
from paceline_bench.workloads.factory import RequestFactory
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.session_files import read_session_objects, session_files
from paceline_bench.workloads.sessions import build_sessions, continue_session
from paceline_bench.workloads.tables import TableRow
from paceline_bench.workloads.texts import DEFAULT_OUTPUT_LEN, SALT_WORDS, draw_salt

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTION_ROLES = ("system", "developer")
ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")
RESULT_ROLES = ("tool", "observation", "function", "ipython")
"""What each form calls the role of a tool's result."""
ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")


class LoggedTurn(NamedTuple):
    num_messages: int
    """How many of the conversation's messages its prompt holds."""
    input_len: int
    """Of their plain text, with no chat template."""
    output_len: int


class LoggedSession(NamedTuple):
    name: str
    messages: list[Message]
    tools: list[Any] | None
    texts: list[str]
    """The plain text of the tools, and then of each message."""
    token_ids: list[np.ndarray]
    """Of each of `texts`."""
    turns: list[LoggedTurn]


def _parsed(row: TableRow, column: str) -> Any:
    """Return a cell that holds a list. Exports often store one as its JSON text."""
    cell = row.get(column)
    return parse_json(cell, f"{row.where}: {column}") if isinstance(cell, str) else cell


def _read_tools(row: TableRow) -> list[Any] | None:
    tools = _parsed(row, "tools") or _parsed(row, "functions") or []
    if not isinstance(tools, list) or not all(_function_of(tool) for tool in tools):
        raise row.error("tools", 'a list of functions, each with a "name"')
    return [{"type": "function", "function": _function_of(tool)} for tool in tools] or None


def _function_of(entry: Any) -> dict[str, Any] | None:
    """Return the function of a tool or a call, which OpenAI's form wraps and ShareGPT's does not."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return None
    kept = {key: value for key, value in function.items() if key not in ("type", "id")}
    if "input_schema" in kept:  # Anthropic's name for it.
        kept["parameters"] = kept.pop("input_schema")
    return kept


def _read_messages(row: TableRow, column: str) -> list[Message]:
    turns = _parsed(row, column)
    if isinstance(turns, list):
        turns = [_as_openai_tool_turn(turn, row.where) for turn in turns]
    messages = conversations.read_messages(TableRow.from_object(row.where, {column: turns}), column)
    if (system := row.get("system")) and messages and messages[0]["role"] != "system":
        instruction = {"system": [{"role": "system", "content": system}]}
        messages[:0] = conversations.read_messages(TableRow.from_object(row.where, instruction), "system")
    for number, message in enumerate(messages, 1):
        _check_message(message, f"{row.where}, message {number}")
    _link_calls(messages, row.where)
    return messages


def _check_message(message: Message, where: str) -> None:
    """Refuse what would be replayed as other turns than the log has."""
    if message["role"] not in ROLES:
        raise BadInput(f"{where}: the role must be one of {', '.join(ROLES)}, but is {message['role']!r:.40}")
    parts = message["content"] if isinstance(message["content"], list) else []
    if kinds := [part["type"] for part in parts if part.get("type") in ANTHROPIC_BLOCKS]:
        raise BadInput(f"{where}: a {kinds[0]} block is Anthropic's form. Save the log in OpenAI's")


def _as_openai_tool_turn(turn: Any, where: str) -> Any:
    """Rewrite a call or a result in ShareGPT's form, or in OpenAI's older one. Other turns stay."""
    if not isinstance(turn, dict):
        return turn
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    text = turn.get("value", turn.get("content"))
    if role == "function_call" and isinstance(text, str):
        calls = parse_json(text, f"{where}: a function_call")
        return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if turn.get("function_call"):
        return turn | {"tool_calls": [turn["function_call"]]}
    if role in RESULT_ROLES:
        return turn | {"role": "tool", "content": _result_content(text)}
    return turn


def _result_content(result: Any) -> Any:
    """Return a tool's result as a request holds it. Logs often keep the value, and not its JSON text."""
    is_parts = isinstance(result, list) and all(isinstance(part, dict) and "type" in part for part in result)
    return (
        result if isinstance(result, str) or (result and is_parts) else json.dumps(result, ensure_ascii=False)
    )


def _link_calls(messages: list[Message], where: str) -> None:
    """Put every call in OpenAI's form, and give ids to the calls and results that the log left without."""
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            # Mistral's template takes only ids of nine letters and digits.
            ids = [str(call.get("id") or f"{number:06}{index:03}") for index, call in enumerate(calls)]
            message["tool_calls"] = [_call(*pair, where) for pair in zip(calls, ids, strict=True)]
            unanswered = ids
        elif message["role"] == "tool":
            call_id = message.setdefault("tool_call_id", unanswered[0] if unanswered else f"{number:09}")
            unanswered = [each for each in unanswered if each != call_id]


def _call(call: dict[str, Any], call_id: str, where: str) -> dict[str, Any]:
    if not (function := _function_of(call)):
        raise BadInput(f'{where}: a tool call must have a "name", but is {call!r:.60}')
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": text}}


def _reply_places(messages: list[Message]) -> list[int]:
    """Return where the assistant begins each reply, which is at the end if the log stops before one."""
    places, awaits_reply = [], False
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and awaits_reply:
            places.append(place)
        if message["role"] not in INSTRUCTION_ROLES:  # Agents put reminders between a turn and its reply.
            awaits_reply = message["role"] != "assistant"
    return [*places, len(messages)] if awaits_reply else places


def _reply_text(messages: list[Message], place: int) -> str:
    """Return all that the assistant wrote from this place on, with its reasoning and its calls."""
    texts = []
    while place < len(messages) and (message := messages[place])["role"] == "assistant":
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        texts += [reasoning if isinstance(reasoning, str) else "", conversations.message_text(message)]
        place += 1
    return "\n".join(filter(None, texts))


def _session(row: TableRow, factory: RequestFactory) -> LoggedSession:
    workload, vocabulary = factory.workload, factory.vocabulary
    columns = [workload.prompt_column] if workload.prompt_column else MESSAGE_COLUMNS
    if not (column := next((name for name in columns if row.get(name) is not None), None)):
        raise BadInput(
            f"{row.where} has no {' or '.join(columns)}; its keys are {', '.join(row.cells):.200}. "
            "Name the one that holds the turns with prompt_column"
        )
    messages, tools = _read_messages(row, column), _read_tools(row)
    if SURROGATE.search(json.dumps([messages, tools], ensure_ascii=False)):
        raise BadInput(f"{row.where}: the conversation holds half of a Unicode character")
    places = _reply_places(messages)
    texts = [json.dumps(tools, ensure_ascii=False) + "\n\n" if tools else ""]
    texts += [conversations.message_text(message) + "\n\n" for message in messages]
    token_ids = vocabulary.encode(texts)
    added = vocabulary.num_special_tokens + (SALT_WORDS + 1) * workload.fresh
    lengths = list(accumulate(map(len, token_ids), initial=added))
    replies = vocabulary.encode([_reply_text(messages, place) for place in places])
    turns = []
    for place, reply in zip(places, replies, strict=True):
        output_len = max(1, len(reply)) if place < len(messages) else DEFAULT_OUTPUT_LEN
        output_len = min(output_len, workload.max_output_len or MAX_TOKENS)
        turns.append(LoggedTurn(place, lengths[place + 1], output_len))
    return LoggedSession(Path(row.where).name, messages, tools, texts, token_ids, turns)


def _is_message(entry: dict[str, Any]) -> bool:
    return entry.keys() >= {"role", "content"} and entry.keys().isdisjoint(MESSAGE_COLUMNS)


def _read_logs(factory: RequestFactory) -> Iterator[LoggedSession]:
    for file in session_files(cast(Path, factory.workload.path)):
        entries = read_session_objects(file)
        for where, stored in entries:
            if _is_message(stored):  # Then the whole file is one conversation.
                where, stored = str(file), {"messages": [stored, *(message for _, message in entries)]}
            yield _session(TableRow.from_object(where, stored), factory)


def replay(factory: RequestFactory) -> list[Request]:
    def build(sessions: list[LoggedSession]) -> list[Request]:
        # One salt for all, so that conversations which share a system prompt still do.
        salt = draw_salt(factory)
        requests, (salt_ids,) = [], factory.vocabulary.encode([salt])
        for session in sessions:
            messages = conversations.with_prefix(session.messages, salt)
            for number, turn in enumerate(session.turns):
                end = turn.num_messages + 1
                request = factory.request(turn.output_len, salt_ids, *session.token_ids[:end])
                request.text = salt + "".join(session.texts[:end])
                request.messages, request.tools = messages[: turn.num_messages], session.tools
                request.session_name = session.name
                continue_session(request, number, factory.workload.think_s or 0)
                requests.append(request)
        return requests

    return build_sessions(factory, _read_logs(factory), build)
