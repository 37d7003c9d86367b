"""The executor for several workers: each gets every step, and one of them replies."""

import atexit
import secrets
import threading
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import msgspec
import zmq

from paceline.config import ConfigError, EngineConfig
from paceline.step import ModelRunnerOutput, PendingDrafts, PendingOutput, SchedulerOutput, TokenMasks
from paceline.weights.model_config import ModelConfig
from paceline.worker.distributed.launchers import Launcher, LocalLauncher
from paceline.worker.distributed.protocol import (
    Call,
    Drafts,
    Execute,
    Output,
    Profile,
    Ready,
    Reply,
    Returned,
    Sample,
    Status,
    WorkerSpec,
    decode_reply,
    encode,
    open_socket,
)
from paceline.worker.distributed.sizes import check_layout

POLL_SECONDS = 0.1


class WorkerLostError(RuntimeError):
    """A worker has exited, so the engine cannot go on."""


class DistributedExecutor:
    supports_prefix_caching = True

    def __init__(self, config: EngineConfig, model: ModelConfig) -> None:
        check_layout(config, model)
        if Path(config.model).exists():  # a Ray worker has a working folder of its own
            config = replace(config, model=str(Path(config.model).absolute()))
        launcher, self._socket = _open_launcher(config), open_socket(zmq.ROUTER)
        self._monitor = monitor = WorkerMonitor(launcher, self._socket)
        self.close = weakref.finalize(self, monitor.close)
        # Close before multiprocessing or Ray ends a worker, which would look like a failure.
        atexit.register(self.close)
        Finalize(None, self.close, exitpriority=0)  # a child of multiprocessing runs this, and no atexit
        self._socket.bind(launcher.endpoint)
        secret, address = secrets.token_hex(16), self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        specs = [
            WorkerSpec(config, rank, address, launcher.store, secret, host)
            for rank, host in enumerate(launcher.hosts)
        ]
        self._secret, self._names = secret.encode(), [f"{secret}{spec.rank}".encode() for spec in specs]
        self._reporter = next(self._names[spec.rank] for spec in specs if spec.reports)
        self._outputs: deque[Output] = deque()  # received, and not yet asked for
        self._drafts: Drafts | None = None  # the latest
        self._num_steps = self._num_calls = 0
        try:
            launcher.start(list(map(msgspec.json.encode, specs)))
            first = self._wait_until_ready(launcher)
        except BaseException:
            self.close()
            raise
        self.info, self.limits, self.kv_cache_config = first.info, first.limits, first.kv_cache_config
        monitor.start()

    def forward(self, step: SchedulerOutput) -> PendingDrafts | None:
        self._num_steps += 1
        self._broadcast(Execute(self._num_steps, step))
        return self._wait_for_drafts if step.masked and step.num_drafts is not None else None

    def sample(self, masks: TokenMasks | None) -> PendingOutput:
        if masks:
            self._broadcast(Sample(masks))
        return partial(self._wait_for_output, self._num_steps)

    def call_workers(self, method: str, *arguments: Any) -> list[Any]:
        self._num_calls += 1
        self._broadcast(Call(self._num_calls, method, arguments))
        replies: list[Returned] = []
        while len(replies) < len(self._names):
            # Replies to an earlier call may come yet, if an exception cut the wait for them short.
            if isinstance(reply := self._receive(), Returned) and reply.number == self._num_calls:
                replies.append(reply)
        if errors := [reply.error for reply in replies if reply.error is not None]:
            raise ConfigError(errors[0])
        return [reply.result for reply in replies]

    def device_bytes(self) -> int:
        """The workers' memory is in their own processes."""
        return 0

    def start_profile(self) -> None:
        self._profile(None)

    def stop_profile(self, path: Path) -> None:
        self._profile(str(path.absolute()))

    def _broadcast(self, command: Execute | Sample | Call) -> None:
        message = encode(command)
        for name in self._names:
            self._socket.send_multipart([name, message])

    def _wait_until_ready(self, launcher: Launcher) -> Ready:
        ready: list[Ready] = []
        while len(ready) < len(self._names):
            reply = self._receive()
            if isinstance(reply, Ready):
                ready.append(reply)
            elif isinstance(reply, Status):
                raise ConfigError(reply.error)
            elif cause := launcher.wait_for_exit(0):
                raise ConfigError(f"at start, {cause}")
        if any((each.info, each.limits) != (ready[0].info, ready[0].limits) for each in ready):
            raise ConfigError(
                "the workers' devices differ; set device, max_num_seqs and max_num_batched_tokens for all"
            )
        return ready[0]

    def _wait_for_drafts(self) -> list[list[int]]:
        while not (self._drafts and self._drafts.number == self._num_steps):
            self._receive()
        return self._drafts.tokens

    def _wait_for_output(self, number: int) -> ModelRunnerOutput:
        while True:
            while not self._outputs:
                self._receive()
            # Earlier outputs are still there if an exception cut the wait for them short.
            if (reply := self._outputs.popleft()).number == number:
                return reply.output

    def _profile(self, path: str | None) -> None:
        self._socket.send_multipart([self._reporter, encode(Profile(path))])
        while not isinstance(reply := self._receive(), Status):
            pass
        if reply.error:
            raise RuntimeError(reply.error)

    def _receive(self) -> Reply | None:
        if self._monitor.failure:
            raise WorkerLostError(self._monitor.failure)
        if not self._socket.poll(int(1000 * POLL_SECONDS)):
            return None
        sender, *parts = self._socket.recv_multipart()
        reply = decode_reply(parts[0]) if sender.startswith(self._secret) else None
        if isinstance(reply, Output):
            self._outputs.append(reply)
        elif isinstance(reply, Drafts):
            self._drafts = reply
        return reply


class WorkerMonitor(threading.Thread):
    """When a worker exits, it stops the others, which may be waiting for that one, and raises."""

    def __init__(self, launcher: Launcher, socket: zmq.Socket) -> None:
        super().__init__(name="workers", daemon=True)
        self._launcher, self._socket, self._closed = launcher, socket, False
        self.failure: str | None = None

    def run(self) -> None:
        while not self._closed:
            if (cause := self._launcher.wait_for_exit(POLL_SECONDS)) and not self._closed:
                self.failure = cause
                self._launcher.stop()
                raise WorkerLostError(cause)

    def close(self) -> None:
        self._closed = True
        if self.is_alive() and self is not threading.current_thread():
            self.join()
        if not self.failure:
            self._launcher.stop()
        self._socket.close()


def _open_launcher(config: EngineConfig) -> Launcher:
    if config.distributed_executor_backend != "ray":
        return LocalLauncher(config)
    try:
        from paceline.worker.distributed.ray_launcher import RayLauncher
    except ImportError:
        raise ConfigError(
            "distributed_executor_backend ray needs an extra: pip install 'paceline[ray]'"
        ) from None
    return RayLauncher(config)
