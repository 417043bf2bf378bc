"""Messages between migload's own processes, over a connected socket."""

import select
import socket
import threading
from collections import deque
from typing import Any

import msgpack

Message = dict[str, Any]

# In a Locust that a supervisor started, this holds the descriptor of the socket between them.
SUPERVISOR_VARIABLE = "MIGLOAD_SUPERVISOR_FD"


class Closed(Exception):
    """The other process has gone."""


class Channel:
    """Each message is a mapping with a `kind`. Under gevent, waiting yields to other greenlets."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unpacker = msgpack.Unpacker(max_buffer_size=2**31 - 1)
        self._arrived: deque[Message] = deque()
        self._sending = threading.Lock()

    @classmethod
    def inherited(cls, descriptor: int) -> "Channel":
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        connection.setblocking(True)
        return cls(connection)

    def send(self, kind: str, /, **content: Any) -> None:
        """A message to a process that has gone is lost; `receive` tells of that."""
        try:
            with self._sending:
                self.socket.sendall(encode(kind, **content))
        except OSError:
            pass

    def receive(self, timeout_s: float | None = None) -> Message | None:
        """The next message, or None if nothing comes for `timeout_s`."""
        while not self._arrived:
            try:
                if timeout_s is not None and not select.select([self.socket], [], [], timeout_s)[0]:
                    return None
                data = self.socket.recv(1 << 17)
            except OSError as error:
                raise Closed from error
            if not data:
                raise Closed
            self._unpacker.feed(data)
            self._arrived.extend(self._unpacker)
        return self._arrived.popleft()

    def close(self) -> None:
        self.socket.close()


def encode(kind: str, /, **content: Any) -> bytes:
    return bytes(msgpack.packb(content | {"kind": kind}))
