"""The life of a worker's process: load its shard, then run the plans that the loop sends."""

import gc
import os
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import msgspec
import torch
import zmq

from paceline.config import ConfigError
from paceline.matchers import TOKENIZERS, with_matcher
from paceline.step import PendingResult
from paceline.weights.model_config import read_model_config
from paceline.worker.distributed.communicator import Peers
from paceline.worker.distributed.pipeline import StageRunner
from paceline.worker.distributed.runners import RankRunner, SpeculativeRankRunner
from paceline.worker.distributed.wire import (
    Answer,
    Ready,
    Result,
    Run,
    Seat,
    decode_command,
    encode,
    open_socket,
)

Reply = Callable[[], Result | Answer]  # waits for the device


def serve_rank(encoded_seat: bytes) -> None:
    """Runs until the process is killed."""
    seat = msgspec.json.decode(encoded_seat, type=Seat)
    warnings.filterwarnings("ignore", ".*all_gather_single")  # a newer name, which PyTorch 2.11 lacks
    inbox = _connect(seat, str(seat.rank))
    try:
        runner = _load(seat)
    except (ConfigError, torch.OutOfMemoryError) as error:
        inbox.send(encode(Answer(str(error))))
        inbox.recv()  # ending now would fail the others first, for a reason that tells nothing
        return
    inbox.send(encode(Ready(runner.info, runner.limits, runner.layout, runner.depth)))
    # A thread waits for each result, so that the next step is launched meanwhile.
    replies: SimpleQueue[Reply] = SimpleQueue()
    threading.Thread(target=_report, args=(seat, runner.device, replies), daemon=True).start()
    samples = seat.rank >= seat.config.world_size - seat.config.tensor_parallel_size
    gc.freeze()
    while True:
        command = decode_command(inbox.recv())
        if not isinstance(command, Run):
            replies.put(partial(Answer, _profile(runner, command.path)))
            continue
        plan = command.plan
        if samples:
            TOKENIZERS.update(command.tokenizers)
            plan.admissions = [each._replace(request=with_matcher(each.request)) for each in plan.admissions]
        runner.forward(plan)
        pending = runner.sample()
        if seat.reports:
            replies.put(partial(_result, command.number, pending))


def _load(seat: Seat) -> RankRunner:
    config, peers = seat.config, Peers(seat)
    plain = SpeculativeRankRunner if config.speculative_config else RankRunner
    return (StageRunner if config.pipeline_parallel_size > 1 else plain)(
        config, read_model_config(config), peers
    )


def _connect(seat: Seat, name: str) -> zmq.Socket:
    socket = open_socket(zmq.DEALER)
    socket.routing_id = f"{seat.secret}{name}".encode()
    socket.connect(seat.loop)
    return socket


def _result(number: int, pending: PendingResult) -> Result:
    return Result(number, pending())


def _profile(runner: RankRunner, path: str | None) -> str | None:
    try:
        runner.stop_profile(Path(path)) if path else runner.start_profile()
    except (RuntimeError, OSError) as error:
        return str(error)
    return None


def _report(seat: Seat, device: torch.device, replies: SimpleQueue[Reply]) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        outbox = _connect(seat, f"{seat.rank}-replies")
        while True:
            outbox.send(encode(replies.get()()))
    except Exception:  # or the loop would wait for ever
        traceback.print_exc()
        os._exit(1)
