"""Flattens the tools of a Responses request into the plain functions that chat templates know.

A tool in a namespace becomes the function `NAMESPACE__NAME`. A custom tool, whose input is free text,
becomes a function of one string. Any other type is a hosted tool, and is left out.
"""

import re
from dataclasses import dataclass
from typing import Literal

import msgspec

from paceline.frontend.chat.conversation import AllowedTools
from paceline.frontend.params import RequestError
from paceline.server.openai.schemas import Json, read_as

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_CUSTOM_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The body of a JSON string, as far as its escapes are complete. A surrogate pair counts as one escape.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?![dD][89a-fA-F])\w{4}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)*'
)


class _InputFormat(msgspec.Struct):
    syntax: str | None = None
    definition: str | None = None


class _Tool(msgspec.Struct):
    """A function, a custom tool or a namespace."""

    name: str
    description: str | None = None
    format: _InputFormat | None = None
    tools: list[Json] = []


class _NamedChoice(msgspec.Struct):
    name: str
    namespace: str | None = None


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client declared it, which is how its calls must come back."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """`functions` holds a request's tools in the chat API's form, by the name that the model sees."""

    def __init__(self, tools: list[Json]) -> None:
        self.functions: dict[str, Json] = {}
        self._client_tools: dict[str, ClientTool] = {}
        for tool in tools:
            if tool.get("type") == "namespace":
                namespace = read_as(_Tool, tool, "tools")
                for index, member in enumerate(namespace.tools):
                    # The namespace's description may be long, so only its first tool carries it.
                    self._add(member, namespace.name, preface=None if index else namespace.description)
            else:
                self._add(tool, namespace=None, preface=None)

    def client_tool(self, function_name: str) -> ClientTool:
        return self._client_tools.get(function_name) or ClientTool(function_name)

    def choose(self, choice: Json) -> tuple[list[Json], Literal["auto", "required"] | Json]:
        """Return the chat API's `tools` and `tool_choice` for a `tool_choice` that is an object."""
        if choice.get("type") == "allowed_tools":
            allowed = read_as(AllowedTools, choice, "tool_choice")
            names = [self._chosen_name(tool) for tool in allowed.tools if _is_callable(tool)]
            return [self.functions[name] for name in dict.fromkeys(names)], allowed.mode
        if not _is_callable(choice):
            raise RequestError("tool_choice can name only a function or a custom tool.", "tool_choice")
        named = {"type": "function", "function": {"name": self._chosen_name(choice)}}
        return list(self.functions.values()), named

    def _chosen_name(self, choice: Json) -> str:
        named = read_as(_NamedChoice, choice, "tool_choice")
        if (name := function_name(named.name, named.namespace)) not in self.functions:
            raise RequestError(f"tool_choice names {name[:200]!r}, which is not in tools.", "tool_choice")
        return name

    def _add(self, given: Json, namespace: str | None, preface: str | None) -> None:
        if not isinstance(given.get("type"), str):
            raise RequestError("Each entry of tools needs a type.", "tools")
        if not _is_callable(given):
            return
        tool = read_as(_Tool, given, "tools")
        name = function_name(tool.name, namespace)
        client_tool = ClientTool(tool.name, namespace, is_custom=given["type"] == "custom")
        if self._client_tools.setdefault(name, client_tool) != client_tool:
            raise RequestError(f"Two entries of tools would both be called {name[:200]!r}.", "tools")
        paragraphs = [preface, tool.description]
        if client_tool.is_custom:
            function: Json = {
                "name": name,
                "description": "",
                "parameters": _CUSTOM_PARAMETERS,
                "strict": True,
            }
            if tool.format and tool.format.definition:
                paragraphs.append(
                    f"The input follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
                )
        else:
            fields = ("name", "description", "parameters", "strict")
            function = {key: value for key, value in given.items() if key in fields and value is not None}
            function["name"] = name
        if any(paragraphs):
            function["description"] = "\n\n".join(filter(None, paragraphs))
        self.functions[name] = {"type": "function", "function": function}


def function_name(name: str, namespace: str | None) -> str:
    """Return the name under which the model sees a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _is_callable(tool: Json) -> bool:
    return tool.get("type") in ("function", "custom")


class CustomInputDecoder:
    """Turns the arguments `{"input": "..."}` of a custom tool's function back into text, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._in_string:
            if not (opening := _CUSTOM_OPENING.match(self._unread)):
                return ""
            self._unread, self._in_string = self._unread[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return msgspec.json.decode(f'"{whole[0]}"', type=str)
