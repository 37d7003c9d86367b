"""Checks that a server did what a pass asked of it. Servers often accept a field and then ignore it.

The lengths of prompts and outputs are checked later, from the stored record, in `results/validity.py`.
"""

import contextlib
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic_core import from_json

from paceline_bench.client.replies import Reply, excerpt
from paceline_bench.engines.facts import work_settings
from paceline_bench.engines.probes import ignores_images
from paceline_bench.engines.running import RunningServer
from paceline_bench.errors import ServerError
from paceline_bench.results.records import DTYPES
from paceline_bench.results.remarks import Remark
from paceline_bench.suite.workload import Workload
from paceline_bench.workloads.conversations import content_text
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.sessions import sessions_text

Answered = list[tuple[Request, Reply]]


def check_compliance(
    running: RunningServer, workload: Workload, answered: Answered, num_choices: int
) -> tuple[list[Remark], list[Remark]]:
    """Return the problems and the notes of a pass, given its requests that succeeded."""
    problems = [*_schema_problems(workload, answered), *_setting_problems(running, answered)]
    problems += [*_choice_problems(answered, num_choices), *_cut_prompt_problems(workload, answered)]
    notes = list(_unapplied_settings(running))
    images = next((request.images for request, _ in answered if request.images), None)
    if images and ignores_images(running, images):
        text = "The server ignores images: it counts as many prompt tokens with them as without."
        problems.append(Remark.of("images_ignored", text))
    if workload.priorities:
        needed, active = running.kind.priority_args, active_args(running)
        if wrong := [name for name, value in needed.items() if not _agrees(active.get(name, value), value)]:
            text = f"The server does not schedule by priority: it needs {wrong[0]} = {needed[wrong[0]]}."
            problems.append(Remark.of("priorities_ignored", text, name=wrong[0]))
        elif not needed or not needed.keys() <= active.keys():
            text = "The harness cannot see whether this server schedules by priority."
            notes.append(Remark.of("priorities_unconfirmed", text))
    return problems, notes


def active_args(running: RunningServer) -> dict[str, Any]:
    """Return the settings that a server is known to run with."""
    active = dict(running.process.command.args) if running.process else {}
    if running.kind.read_args:
        with contextlib.suppress(ServerError, TypeError, ValueError):
            active |= dict(running.kind.read_args(running.server))
    return active


def reports_cached_tokens(running: RunningServer, answered: Answered) -> bool:
    """Return whether a reply without a count of cached tokens had none. If not, the count is unknown."""
    if any(reply.cached_tokens is not None for _, reply in answered):
        return True
    needed = running.kind.cache_report_args
    active = active_args(running) if needed else {}
    return bool(needed) and all(_agrees(active.get(name), value) for name, value in needed.items())


def _agrees(given: Any, wanted: Any) -> bool:
    return given == wanted or (given == "" and wanted is True)  # The empty string is a bare flag.


def _setting_problems(running: RunningServer, answered: Answered) -> Iterator[Remark]:
    asked = DTYPES.get(str(running.args.get("dtype")).lower())
    reported = DTYPES.get(str(running.server.facts.dtype).lower())
    if asked and reported and asked != reported:
        text = f"The suite asks for {asked}, but the server runs in {reported}."
        yield Remark.of("setting_ignored", text, name="dtype")
    if running.args.get("enable_prefix_caching") is False:
        cached = sum(reply.cached_tokens or 0 for _, reply in answered)
        # New prompts share a BOS or the start of a chat template, which is too little to change the work.
        if cached > 0.25 * sum(reply.input_tokens or request.input_len for request, reply in answered):
            text = f"The suite turns prefix caching off, but the server took {cached} tokens from its cache."
            yield Remark.of("setting_ignored", text, name="enable_prefix_caching")


def _choice_problems(answered: Answered, num_choices: int) -> Iterator[Remark]:
    counts = [len(reply.finished_choices) for request, reply in answered if not request.injected]
    if num_choices > 1 and (wrong := [count for count in counts if count != num_choices]):
        text = f"The suite asks for {num_choices} choices, but {len(wrong)} replies had {wrong[0]}."
        yield Remark.of("choices_ignored", text, requests=len(wrong))


def _cut_prompt_problems(workload: Workload, answered: Answered) -> Iterator[Remark]:
    """Find the conversations that a server shortened to fit its context, and did not refuse.

    Their true length is unknown, since the server applies the template. But a prompt has no fewer tokens
    than the user wrote words, and each turn is longer than the last unless the template drops reasoning.
    """
    if workload.dataset != "conversations":
        return
    turns = [(request, reply.input_tokens) for request, reply in answered if reply.input_tokens]
    cut = []
    for (request, counted), (following, counted_next) in pairwise([*turns, (Request(), 0)]):
        if following.turn > request.turn and following.session_name == request.session_name:
            if counted_next <= counted and not _has_reasoning(following):
                cut.append(request.session_name)
        elif counted < _user_words(request):  # It is its session's last turn.
            cut.append(request.session_name)
    if cut:
        names = sessions_text(cut)
        text = f"The server cut the prompts of {names}: it counted too few tokens. Raise its context."
        yield Remark.of("prompts_cut", text, sessions=len(set(cut)))


def _user_words(request: Request) -> int:
    return sum(len(content_text(each).split()) for each in request.messages or () if each["role"] == "user")


def _has_reasoning(request: Request) -> bool:
    return any(
        each.keys() & {"reasoning", "reasoning_content"} or "</think>" in content_text(each)
        for each in request.messages or ()
    )


def _unapplied_settings(running: RunningServer) -> Iterator[Remark]:
    for name in () if running.process else work_settings(running.args):
        if not (name == "dtype" and running.server.facts.dtype):
            text = f"{name} was not applied: the server was already running."
            yield Remark.of("setting_not_applied", text, name=name)


def _schema_problems(workload: Workload, answered: Answered) -> Iterator[Remark]:
    structured = [(request, reply) for request, reply in answered if request.json_schema is not None]
    if not structured:
        return
    # Imported late: few passes have a schema. An empty registry keeps a `$ref` from reaching the network.
    from jsonschema.validators import validator_for
    from referencing import Registry

    validator = validator_for(workload.json_schema)(workload.json_schema, registry=Registry())
    faults = [
        fault
        for request, reply in structured
        if (fault := _schema_fault(validator, request, reply, workload.forces_length))
    ]
    if faults:
        text = f"{len(faults)} of {len(structured)} replies do not follow the JSON schema: {faults[0]}."
        yield Remark.of("schema_not_followed", text, count=len(faults), total=len(structured))


def _schema_fault(validator: Any, request: Request, reply: Reply, forced_length: bool) -> str | None:
    """Return how a reply breaks its schema. One that the token limit cut need only be the start of JSON."""
    text = reply.content.strip()
    was_cut = reply.reached_limit or (reply.output_tokens or 0) >= request.output_len
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None if was_cut and _is_start_of_json(text) else f"{excerpt(text, 60)!r} is not JSON"
    if end < len(text) and not forced_length and not (was_cut and _is_start_of_json(text)):
        return f"{excerpt(text[end:], 60)!r} follows the JSON value"
    if was_cut and isinstance(value, int | float):  # More digits might have come.
        return None
    try:
        error = next(validator.iter_errors(value), None)
    except Exception as failure:  # A malformed schema can raise anything.
        return f"the schema cannot be checked ({excerpt(str(failure), 100)})"
    return error and excerpt(error.message, 100)


def _is_start_of_json(text: str) -> bool:
    try:
        # A grammar may allow half of a surrogate pair, which this parser does not.
        from_json(text.replace("\\ud", "\\u0").replace("\\uD", "\\u0"))
    except ValueError as error:
        return str(error).startswith("EOF while parsing")
    return True
