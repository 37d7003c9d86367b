"""Plays an RL trainer beside the clients: it pauses the server, puts it to sleep and replaces its weights."""

import json
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from random import Random
from time import monotonic
from typing import Literal

from ci.soak.cases import Case, Json
from ci.soak.replies import check_response, require
from ci.soak.server import Server
from ci.soak.wire import DISCONNECT_PHASES, Connection

# What may happen to a request meanwhile: a 503, an abort, other weights, or two versions within its reply.
Effect = Literal["refused", "aborted", "updated", "mixed"]

# By the mode of a pause or a sleep, as docs/rl.md has them.
_EFFECTS: dict[str, list[Effect]] = {"abort": ["refused", "aborted"], "wait": ["refused"], "keep": []}


class Trainer:
    def __init__(self, server: Server, versions: list[str], seed: int, counts: Counter[str]) -> None:
        """`versions` are the folders of the weights. `counts` gets the calls that it makes, by route."""
        self.version = 0  # the one that is loaded
        self._server, self._versions, self._counts = server, versions, counts
        self._random = Random(seed)
        self._ends: dict[Effect, float] = {}  # when each effect was last possible
        actions: list[Callable[[], Awaitable[None]]] = [self._abort, self._leave_update, self._restart_update]
        actions += [self.update, *(partial(self._pause, mode) for mode in _EFFECTS)]
        actions += [partial(self._sleep, level, mode) for level in range(3) for mode in _EFFECTS]
        self._actions = cycle(self._random.sample(actions, len(actions)))

    def effects_since(self, start: float) -> set[Effect]:
        """Return what the trainer may have done to a request that was sent at `start` and has just ended."""
        return {effect for effect, end in self._ends.items() if end >= start}

    async def interrupt(self) -> None:
        """Take the next of its actions, each of which leaves the server serving."""
        await next(self._actions)()
        name = json.loads(await self._server.get("/weight_info"))["weight_version"]
        require(name == str(self.version), f"the weights are named {name} after an update to {self.version}")

    async def update(self) -> None:
        """Load the other version, in one call."""
        with self._causing("updated"):
            await self._call("/update_weights", self._next_update())
            self.version = 1 - self.version

    async def _abort(self) -> None:
        with self._causing("aborted"):
            await self._call("/abort_requests")

    async def _leave_update(self) -> None:
        """Hang up on an update, which may or may not take effect, and ask for the same again."""
        connection, phase = Connection(self._server.port), self._random.choice(DISCONNECT_PHASES)
        with self._causing("updated"):
            request = Case("trainer", "/update_weights", self._next_update()).request
            await connection.disconnect_early(request, phase, self._random)
            await self.update()

    async def _restart_update(self) -> None:
        """Begin an update in parts, and drop it for a whole one, as a trainer that was restarted would."""
        with self._causing("refused"):
            await self._call("/start_weight_update")
            await self.update()

    async def _pause(self, mode: str) -> None:
        with self._causing(*_EFFECTS[mode]):
            await self._call("/pause", {"mode": mode, "clear_cache": self._random.random() < 0.5})
            await self._update_while_stopped(mode, chance=0.5)
            await self._call("/resume")

    async def _sleep(self, level: int, mode: str) -> None:
        with self._causing(*_EFFECTS[mode]):
            await self._call("/sleep", {"level": level, "mode": mode})
            if level:
                await self._call("/wake_up", {"tags": ["weights"]})
            await self._update_while_stopped(mode, chance=1 if level == 2 else 0.3)
            await self._call("/wake_up")

    async def _update_while_stopped(self, mode: str, chance: float) -> None:
        if self._random.random() < chance:
            kept: list[Effect] = ["mixed"] if mode == "keep" else []
            with self._causing(*kept):
                await self.update()

    def _next_update(self) -> Json:
        version = 1 - self.version
        return {"update_info": {"weights_path": self._versions[version], "weight_version": str(version)}}

    async def _call(self, path: str, body: Json | None = None) -> None:
        case = Case("trainer", path, body or {})
        self._counts[path.removeprefix("/")] += 1
        check_response(case, await self._server.send(case.request))

    @contextmanager
    def _causing(self, *effects: Effect) -> Iterator[None]:
        self._ends |= dict.fromkeys(effects, math.inf)
        try:
            yield
        finally:
            self._ends |= dict.fromkeys(effects, monotonic())
