"""The ZeroMQ sockets through which one engine core and its clients reach each other."""

from dataclasses import dataclass

import zmq

ENGINE = "engine"  # the name of the engine's inbox; a client's inbox is named after its index


@dataclass(frozen=True)
class Link:
    """The address of an engine core. Each end binds one inbox, and connects to the inboxes of the others."""

    folder: str  # holds the Unix sockets, and only its owner may enter it
    sentinel: int | None = None  # a file descriptor that becomes readable when the engine has stopped

    def bind_inbox(self, context: zmq.Context, name: str | int) -> zmq.Socket:
        socket = _open_socket(context, zmq.PULL)
        socket.bind(f"ipc://{self.folder}/{name}")
        return socket

    def connect_to_inbox(self, context: zmq.Context, name: str | int) -> zmq.Socket:
        socket = _open_socket(context, zmq.PUSH)
        socket.connect(f"ipc://{self.folder}/{name}")
        return socket


def _open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    # The queues have no limit, so that neither end ever waits for the other.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    return socket
