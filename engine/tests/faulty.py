"""The `paceline` command on the scripted engine, with a fault planted for each of the soak's checks."""

import asyncio
import itertools
import os

import scripted
from msgspec.structs import replace

from paceline import cli
from paceline.frontend import output_processor
from paceline.server import http


class FaultyEngine(scripted.ScriptedEngine):
    """It also ignores grammars, and never preempts."""

    def __init__(self, config):
        super().__init__(config.max_model_len, vocab=2048)
        self.info, self.hoard = replace(self.info, device="cuda"), []
        self.script = lambda request: [2 + request.id % 2000, 1]

    def add(self, request):
        if len(request.prompt) > 1:
            self.hoard.append(b"x" * 2**19)
        super().add(request)

    def stats(self):
        return replace(super().stats(), used_blocks=1, device_bytes=len(self.hoard) * 2**20)


class FaultyApp(http.App):
    def __init__(self, service):
        super().__init__(service)
        self._streams = itertools.count()
        service.metrics.opened(None)  # and never closed

    async def __call__(self, scope, receive, send):
        async def spoil(message):
            if message.get("status") in (400, 404):
                message["status"] = 200 if message["status"] == 400 else 500
            if message.get("body", b"").endswith(b"[DONE]\n\n"):
                match next(self._streams):
                    case 0:
                        await asyncio.sleep(3600)
                    case number if number % 9 == 1:
                        message["body"] = b'data: {"error": "planted"}\n\n' + message["body"]
                    case number if number % 9 == 2:
                        message["body"] = b"\n\n"
                    case number if number % 9 == 3:
                        return
            await send(message)

        await super().__call__(scope, receive, spoil)


if __name__ == "__main__":
    http.App, scripted.CRASH, scripted.FAIL = FaultyApp, None, None
    output_processor.output_error = lambda check, was_cut: None  # or the server would catch broken grammars
    try:
        cli.main(start=FaultyEngine)
    finally:
        os._exit(3)
