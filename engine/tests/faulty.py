"""The `paceline` command on the scripted engine, with a fault planted for each of the soak's checks."""

import asyncio
import itertools
import os

import scripted
from msgspec.structs import replace

from paceline import cli
from paceline.core.control import EngineControl
from paceline.frontend import output_processor
from paceline.server import http
from paceline.server.exchange import Exchange


class FaultyEngine(scripted.ScriptedEngine):
    """It also ignores grammars and new weights, and never preempts."""

    can_sleep = True

    def __init__(self, config):
        super().__init__(config.max_model_len, vocab=2048)
        self.is_under_load = False  # from the first crowd on, after the probes' first answers
        self.info, self.hoard = replace(self.info, device="cuda"), []
        self.script = lambda request: [2 + request.id % 2000 if self.is_under_load else 2, 1]

    def preempt_all(self):
        pass

    def call_workers(self, method, *arguments):
        return [True]

    def add(self, request):
        self.is_under_load |= request.max_tokens == 2
        if len(request.prompt) > 1:
            self.hoard.append(b"x" * 2**19)
        super().add(request)

    def _advance(self, output, request, done):
        if request.id % 7 == 0 and self.is_under_load:
            output.finished[request.id] = "abort"
            return self.abort(request.id)
        return super()._advance(output, request, done)

    def stats(self):
        return replace(super().stats(), used_blocks=1, device_bytes=len(self.hoard) * 2**20)


class FaultyApp(http.App):
    def __init__(self, service):
        super().__init__(service)
        self._streams, self._hoard = itertools.count(), []
        service.metrics.opened(None)  # and never closed

    async def __call__(self, scope, receive, send):
        self._hoard.append(b"x" * 2**18)

        async def spoil(message):
            if b"event: message_stop" in message.get("body", b""):
                message["body"] = message["body"].replace(b"message_stop", b"message_delta")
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

        if scope["path"] == "/tokenize":
            error = {"error": {"message": "The engine is paused.", "code": 503}}
            return await Exchange(scope, receive, send).respond(error, 503)
        return await super().__call__(scope, receive, spoil)


if __name__ == "__main__":
    http.App, scripted.CRASH, scripted.FAIL = FaultyApp, None, None
    output_processor.output_error = lambda check, was_cut: None  # or the server would catch broken grammars
    EngineControl.get_weight_version = lambda self: "default"
    try:
        cli.main(start=FaultyEngine)
    finally:
        os._exit(3)
