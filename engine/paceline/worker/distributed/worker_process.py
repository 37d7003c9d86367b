"""The main loop of a worker's process: load its shard, then run the steps that the executor sends."""

import gc
import os
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
import torch
import zmq

from paceline.config import ConfigError
from paceline.step import PendingDrafts, PendingOutput
from paceline.weights.model_config import read_model_config
from paceline.worker.distributed.communicator import DistributedCommunicator
from paceline.worker.distributed.protocol import (
    Call,
    Drafts,
    Execute,
    Output,
    Ready,
    Reply,
    Returned,
    Status,
    WorkerSpec,
    decode_command,
    encode,
    open_socket,
)
from paceline.worker.model_runner import ModelRunner

PendingReply = Callable[[], Reply]  # waits for the device


def run_worker(encoded_spec: bytes) -> None:
    """Serve the executor until the process is killed."""
    spec = msgspec.json.decode(encoded_spec, type=WorkerSpec)
    warnings.filterwarnings("ignore", ".*all_gather_single")  # a newer name, which PyTorch 2.11 lacks
    inbox = _connect(spec, str(spec.rank))
    try:
        communicator = DistributedCommunicator(spec)
        runner = ModelRunner(spec.config, read_model_config(spec.config), communicator)
    except (ConfigError, torch.OutOfMemoryError) as error:
        inbox.send(encode(Status(str(error))))
        inbox.recv()  # exiting now would make the other workers fail first, with a misleading error
        return
    inbox.send(encode(Ready(runner.info, runner.limits, runner.kv_cache_config)))
    # A thread waits for each reply, so that the next step is launched meanwhile.
    replies: SimpleQueue[PendingReply] = SimpleQueue()
    threading.Thread(target=_send_replies, args=(spec, runner.device, replies), daemon=True).start()
    gc.freeze()
    while True:
        command = decode_command(inbox.recv())
        if isinstance(command, Call):
            replies.put(partial(Returned, command.number, *_call(runner, command)))
            continue
        if not isinstance(command, Execute):
            replies.put(partial(Status, _profile(runner, command.path)))
            continue
        drafts = runner.forward(command.step)
        if drafts and spec.reports:
            replies.put(partial(_drafts, command.number, drafts))
        output = runner.sample(decode_command(inbox.recv()).masks if command.step.masked else None)
        if spec.reports:
            replies.put(partial(_output, command.number, output))


def _connect(spec: WorkerSpec, name: str) -> zmq.Socket:
    socket = open_socket(zmq.DEALER)
    socket.routing_id = f"{spec.secret}{name}".encode()
    socket.connect(spec.executor)
    return socket


def _drafts(number: int, pending: PendingDrafts) -> Drafts:
    return Drafts(number, pending())


def _output(number: int, pending: PendingOutput) -> Output:
    return Output(number, pending())


def _call(runner: ModelRunner, call: Call) -> tuple[Any, str | None]:
    """Return the result, or else the error."""
    try:
        return runner.call_workers(call.method, *call.arguments)[0], None
    except Exception as error:  # the executor reports it, and the worker lives on
        return None, str(error)


def _profile(runner: ModelRunner, path: str | None) -> str | None:
    """Start a profile, or stop it and write it to `path`. Return any error."""
    try:
        runner.stop_profile(Path(path)) if path else runner.start_profile()
    except (RuntimeError, OSError) as error:
        return str(error)
    return None


def _send_replies(spec: WorkerSpec, device: torch.device, replies: SimpleQueue[PendingReply]) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        outbox = _connect(spec, f"{spec.rank}-replies")
        while True:
            outbox.send(encode(replies.get()()))
    except Exception:  # or the executor would wait for ever
        traceback.print_exc()
        os._exit(1)
