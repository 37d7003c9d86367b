"""Where the engine process and its clients find each other."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import zmq

from paceline.ipc.protocol import Add as Add

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Link:
    folder: str  # only its owner may enter it
    ranks: int = 1  # how many front ends; a request id belongs to rank id % ranks
    sentinel: int | None = None  # a file descriptor that can be read once the loop's process has ended

    def open(self, context: zmq.Context, kind: int, name: str | int) -> zmq.Socket:
        socket = context.socket(kind)
        # No limit on queues, so that neither end ever waits for the other.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        (socket.bind if kind == zmq.PULL else socket.connect)(f"ipc://{self.folder}/{name}")
        return socket
