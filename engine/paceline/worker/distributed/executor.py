"""The loop's end of several workers: each gets every plan, and one of them answers."""

import atexit
import secrets
import threading
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import zmq

from paceline.config import ConfigError, EngineConfig
from paceline.step import ModelRunnerOutput, PendingResult, SchedulerOutput
from paceline.weights.model_config import ModelConfig
from paceline.worker.distributed.launchers import Launcher, LocalLauncher
from paceline.worker.distributed.sizes import check_layout
from paceline.worker.distributed.wire import (
    Answer,
    Profile,
    Ready,
    Result,
    Run,
    Seat,
    decode_reply,
    encode,
    open_socket,
    without_matcher,
)

GLANCE_SECONDS = 0.1


class WorkerLostError(RuntimeError):
    """The engine cannot go on."""


class ParallelExecutor:
    reuses_prefixes = True

    def __init__(self, config: EngineConfig, model: ModelConfig) -> None:
        check_layout(config, model)
        if Path(config.model).exists():  # a Ray worker has a working folder of its own
            config = replace(config, model=str(Path(config.model).absolute()))
        launcher, self._socket = _open_launcher(config), open_socket(zmq.ROUTER)
        self._watch = watch = Watch(launcher, self._socket)
        self.close = weakref.finalize(self, watch.close)
        # Before multiprocessing or Ray ends a worker, which would look like a loss.
        atexit.register(self.close)
        self._socket.bind(launcher.endpoint)
        secret, address = secrets.token_hex(16), self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        seats = [
            Seat(config, rank, address, launcher.store, secret, host)
            for rank, host in enumerate(launcher.hosts)
        ]
        self._secret, self._names = secret.encode(), [f"{secret}{seat.rank}".encode() for seat in seats]
        self._reporter = next(self._names[seat.rank] for seat in seats if seat.reports)
        self._results: deque[Result] = deque()  # that came before an answer
        self._steps, self._sent_tokenizers = 0, set[str]()
        try:
            launcher.start(list(map(msgspec.json.encode, seats)))
            first = self._wait_until_ready(launcher)
        except BaseException:
            self.close()
            raise
        self.info, self.limits, self.layout = first.info, first.limits, first.layout
        self.depth = first.depth
        watch.start()

    def forward(self, plan: SchedulerOutput) -> None:
        logits_processors = (admission.request.logits_processors for admission in plan.admissions)
        files = {
            each.grammar.tokenizer_file for each in logits_processors if each and each.grammar
        } - self._sent_tokenizers
        self._steps += 1
        plan = replace(plan, admissions=list(map(without_matcher, plan.admissions)))
        message = encode(Run(self._steps, plan, {file: Path(file).read_text("utf-8") for file in files}))
        for name in self._names:
            self._socket.send_multipart([name, message])
        self._sent_tokenizers |= files

    def sample(self) -> PendingResult:
        return partial(self._result, self._steps)

    def start_profile(self) -> None:
        self._profile(None)

    def stop_profile(self, path: Path) -> None:
        self._profile(str(path.absolute()))

    def _wait_until_ready(self, launcher: Launcher) -> Ready:
        ready: list[Ready] = []
        while len(ready) < len(self._names):
            reply = self._receive()
            if isinstance(reply, Ready):
                ready.append(reply)
            elif isinstance(reply, Answer):
                raise ConfigError(reply.error)
            elif cause := launcher.ended(0):
                raise ConfigError(f"at start, {cause}")
        if any((each.info, each.limits) != (ready[0].info, ready[0].limits) for each in ready):
            raise ConfigError(
                "the workers' devices differ; set device, max_num_seqs and max_num_batched_tokens for all"
            )
        return ready[0]

    def _result(self, number: int) -> ModelRunnerOutput:
        """Earlier ones are still there if an interrupt cut the wait for them short."""
        while True:
            while not self._results:
                self._receive()
            if (result := self._results.popleft()).number == number:
                return result.step

    def _profile(self, path: str | None) -> None:
        self._socket.send_multipart([self._reporter, encode(Profile(path))])
        while not isinstance(reply := self._receive(), Answer):
            pass
        if reply.error:
            raise RuntimeError(reply.error)

    def _receive(self) -> Ready | Result | Answer | None:
        if self._watch.loss:
            raise WorkerLostError(self._watch.loss)
        if not self._socket.poll(int(1000 * GLANCE_SECONDS)):
            return None
        sender, *parts = self._socket.recv_multipart()
        reply = decode_reply(parts[0]) if sender.startswith(self._secret) else None
        if isinstance(reply, Result):
            self._results.append(reply)
        return reply


class Watch(threading.Thread):
    """When one worker ends, it ends the others, which may be waiting for that one. Then it raises."""

    def __init__(self, launcher: Launcher, socket: zmq.Socket) -> None:
        super().__init__(name="workers", daemon=True)
        self._launcher, self._socket, self._closed = launcher, socket, False
        self.loss: str | None = None

    def run(self) -> None:
        while not self._closed:
            if (cause := self._launcher.ended(GLANCE_SECONDS)) and not self._closed:
                self.loss = cause
                self._launcher.stop()
                raise WorkerLostError(cause)

    def close(self) -> None:
        self._closed = True
        if self.is_alive() and self is not threading.current_thread():
            self.join()
        if not self.loss:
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
