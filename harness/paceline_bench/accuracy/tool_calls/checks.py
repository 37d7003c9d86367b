"""The checks of one case of a `tool_calls` test. Each gives the fault that it found, or "" for none."""

import json
from typing import Any

from jsonschema.exceptions import best_match
from referencing.exceptions import Unresolvable
from scipy.optimize import linear_sum_assignment

from paceline_bench.accuracy.tool_calls.chat_replies import Call, ChatReply
from paceline_bench.client.replies import excerpt
from paceline_bench.errors import BadInput, repeated
from paceline_bench.suite.tool_call_cases import ANY_OF, MODEL_MARKUP, Case, ExpectedCall


def check_case(case: Case, whole: ChatReply, streamed: ChatReply, is_repeatable: bool) -> dict[str, str]:
    """Return, by metric, the result of each check that applies to this case.

    `is_repeatable` is false if the server gave two different whole replies, so that no stream could match.
    """
    results = {"call_accuracy": _decision_fault(case, whole)}
    if case.expected:
        results["tool_accuracy"] = _tool_fault(case, whole)
        results["argument_accuracy"] = results["tool_accuracy"] or _argument_fault(case, whole)
    if whole.calls or streamed.calls:
        results["schema_accuracy"] = _schema_fault(case, whole) or _in_stream(_schema_fault(case, streamed))
    results["format_accuracy"] = _format_fault(case, whole) or _in_stream(_format_fault(case, streamed))
    # Half a call has no right form: some servers return its text, and others the arguments so far.
    both_end_in_a_call = whole.is_cut and streamed.is_cut and bool(whole.calls or streamed.calls)
    if is_repeatable and not both_end_in_a_call and not (whole.error and streamed.error):
        results["stream_match"] = difference(whole, streamed)
    return results


def difference(whole: ChatReply, streamed: ChatReply) -> str:
    """Compare two replies, but for their calls' ids, the spacing of JSON and whitespace around the text."""
    if error := whole.error or streamed.error:
        return "" if whole.error and streamed.error else f"only one of the two failed: {error}"
    parts = {
        "the calls are": [_canonical_calls(reply) for reply in (whole, streamed)],
        "the text is": [reply.content.strip() for reply in (whole, streamed)],
        "the reasoning is": [reply.reasoning.strip() for reply in (whole, streamed)],
        "the finish reason is": [str(reply.finish_reason) for reply in (whole, streamed)],
    }
    for part, (first, second) in parts.items():
        if first != second:
            return f"{part} {excerpt(first, 120)!r} whole, and {excerpt(second, 120)!r} streamed"
    return ""


def _canonical_calls(reply: ChatReply) -> str:
    return " ".join(
        call.name + json.dumps(call.decoded_arguments(), sort_keys=True, ensure_ascii=False)
        for call in reply.calls
    )


def _in_stream(fault: str) -> str:
    return fault and f"in the stream, {fault}"


def _names(calls: list[Call] | list[ExpectedCall]) -> str:
    return excerpt(", ".join(sorted(call.name for call in calls)), 120) or "nothing"


def _decision_fault(case: Case, reply: ChatReply) -> str:
    if reply.error:
        return str(reply.error)
    if reply.is_cut and not reply.calls and not reply.content.strip():
        return "it reached the token limit before it answered"
    return "" if bool(reply.calls) == bool(case.expected) else _tool_fault(case, reply)


def _tool_fault(case: Case, reply: ChatReply) -> str:
    if sorted(call.name for call in reply.calls) == sorted(call.name for call in case.expected):
        return ""
    return f"it called {_names(reply.calls)}, and should call {_names(case.expected)}"


def _argument_fault(case: Case, reply: ChatReply) -> str:
    """Pair the calls with the expected ones, in whichever order matches most."""
    fits = [
        [
            call.name == expected.name and _matches(expected.arguments, call.decoded_arguments())
            for call in reply.calls
        ]
        for expected in case.expected
    ]
    for row, column in zip(*linear_sum_assignment(fits, maximize=True), strict=True):
        if not fits[row][column]:
            expected = case.expected[row]
            arguments = excerpt(json.dumps(expected.arguments, ensure_ascii=False), 120)
            return f"no call to {expected.name} has {arguments}"
    return ""


def _matches(expected: Any, given: Any) -> bool:
    """An object may have more keys than expected, and a string another case or spaces at its ends."""
    if isinstance(expected, dict) and isinstance(expected.get(ANY_OF), list):
        return any(_matches(choice, given) for choice in expected[ANY_OF])
    if isinstance(expected, dict):
        return isinstance(given, dict) and all(_matches(expected[key], given.get(key)) for key in expected)
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(_matches, expected, given))
    if isinstance(expected, str):
        return isinstance(given, str) and given.strip().casefold() == expected.strip().casefold()
    return expected == given and isinstance(expected, bool) == isinstance(given, bool)


def _schema_fault(case: Case, reply: ChatReply) -> str:
    functions = {function.name: function for function in case.tools}
    for call in reply.calls:
        if call.name not in functions:
            return f"it called {excerpt(call.name, 120)!r}, which is not a listed tool"
        if not isinstance(arguments := call.decoded_arguments(), dict):
            return f"the arguments of {call.name} are no JSON object: {excerpt(call.arguments, 120)!r}"
        try:
            error = best_match(functions[call.name].validator().iter_errors(arguments))
        except Unresolvable as unknown:
            raise BadInput(f"the schema of {call.name} refers to {unknown.ref}, which it lacks") from None
        if error:
            return f"in the arguments of {call.name}, {error.json_path}: {excerpt(error.message, 120)}"
    return ""


def _format_fault(case: Case, reply: ChatReply) -> str:
    """Check what a client relies on, whatever the model chose to do."""
    if reply.error:
        return str(reply.error)
    ids = [call.id for call in reply.calls]
    if not all(ids) or repeated(ids):
        return "its calls do not each have an id of their own"
    if len(ids) > 1 and case.parallel_tool_calls is False:
        return f"it made {len(ids)} calls, although parallel_tool_calls is false"
    allowed = ["tool_calls" if reply.calls else "stop", "length"]
    if case.tool_choice not in (None, "auto"):
        allowed.append("stop")  # OpenAI ends a forced call so.
    if reply.finish_reason not in allowed:
        return f"its finish reason is {excerpt(str(reply.finish_reason), 40)}, and should be {allowed[0]}"
    # The conversation may quote a tag, and the token limit may have cut a call before it could be parsed.
    leaked = MODEL_MARKUP.search(reply.content)
    if leaked and not reply.is_cut and leaked[0] not in json.dumps(case.messages, ensure_ascii=False):
        return f"its text holds the model's markup {leaked[0]}"
    return ""
