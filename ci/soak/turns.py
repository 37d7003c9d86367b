"""An agent's turn, with tools and images, as each of the three chat APIs spells it."""

import base64
import io
import json
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Literal

from ci.soak.cases import CHAT, MESSAGES, RESPONSES, Json, closed_object

ToolChoice = Literal["auto", "none", "required", "named"]

TOOL, _PARAMETERS = "switch", closed_object(on={"type": "boolean"})
CALLS_PATTERN = r'(switch\{"on": ?(true|false)\})+'
_CALL_ID, _ARGUMENTS = "call_1", {"on": True}


@cache
def picture(seed: int) -> str:
    """Return a PNG of noise, in base64. Its size is drawn too, and some must be scaled down."""
    from PIL import Image  # a soak without images needs no Pillow

    random, file = Random(seed), io.BytesIO()
    width, height = random.randint(8, 120), random.randint(8, 120)
    Image.frombytes("L", (width, height), random.randbytes(width * height)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@dataclass
class Turn:
    question: str
    images: list[str]  # PNGs in base64
    max_tokens: int
    tool_choice: ToolChoice | None = None  # None offers no tools
    result: str | None = None  # of an earlier call, which the images then come with

    def body(self, path: str) -> Json:
        return {CHAT: self._chat, RESPONSES: self._responses, MESSAGES: self._messages}[path]()

    def _chat(self) -> Json:
        parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in self._urls()]
        parts.append({"type": "text", "text": self.result or self.question})
        messages: list[Json] = [{"role": "user", "content": self.question if self.result else parts}]
        if self.result:
            function = {"name": TOOL, "arguments": json.dumps(_ARGUMENTS)}
            messages += [
                {
                    "role": "assistant",
                    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}],
                },
                {"role": "tool", "tool_call_id": _CALL_ID, "content": parts},
            ]
        tool = {"type": "function", "function": {"name": TOOL, "parameters": _PARAMETERS}}
        choice = tool if self.tool_choice == "named" else self.tool_choice
        return {"messages": messages, "max_tokens": self.max_tokens} | self._tools(tool, choice)

    def _responses(self) -> Json:
        parts = [{"type": "input_image", "image_url": url} for url in self._urls()]
        parts.append({"type": "input_text", "text": self.result or self.question})
        items: list[Json] = [{"role": "user", "content": self.question if self.result else parts}]
        if self.result:
            items += [
                {
                    "type": "function_call",
                    "call_id": _CALL_ID,
                    "name": TOOL,
                    "arguments": json.dumps(_ARGUMENTS),
                },
                {"type": "function_call_output", "call_id": _CALL_ID, "output": parts},
            ]
        tool = {"type": "function", "name": TOOL, "parameters": _PARAMETERS}
        choice = {"type": "function", "name": TOOL} if self.tool_choice == "named" else self.tool_choice
        return {"input": items, "max_output_tokens": self.max_tokens} | self._tools(tool, choice)

    def _messages(self) -> Json:
        sources = [{"type": "base64", "media_type": "image/png", "data": image} for image in self.images]
        parts: list[Json] = [{"type": "image", "source": source} for source in sources]
        parts.append({"type": "text", "text": self.result or self.question})
        messages: list[Json] = [{"role": "user", "content": self.question if self.result else parts}]
        if self.result:
            call = {"type": "tool_use", "id": _CALL_ID, "name": TOOL, "input": _ARGUMENTS}
            messages += [
                {"role": "assistant", "content": [call]},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": parts}],
                },
            ]
        forced = {"required": {"type": "any"}, "named": {"type": "tool", "name": TOOL}}
        choice = forced.get(str(self.tool_choice), {"type": self.tool_choice})
        tool = {"name": TOOL, "input_schema": _PARAMETERS}
        return {"messages": messages, "max_tokens": self.max_tokens} | self._tools(tool, choice)

    def _urls(self) -> list[str]:
        return [f"data:image/png;base64,{image}" for image in self.images]

    def _tools(self, tool: Json, choice: object) -> Json:
        return {"tools": [tool], "tool_choice": choice} if self.tool_choice else {}
