"""Messages between migload's own processes, over a connected socket."""

import select
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, dataclass_transform

import msgpack

# In a Locust that a supervisor started, this holds the descriptor of the socket between them.
SUPERVISOR_VARIABLE = "MIGLOAD_SUPERVISOR_FD"
# What a Locust master shares with its workers on other hosts.
SECRET_VARIABLE = "MIGLOAD_WORKER_SECRET"


_KINDS: dict[str, type["Message"]] = {}


@dataclass_transform(frozen_default=True)
class Message:
    """Each subclass is a frozen dataclass, whose fields hold what MessagePack can carry."""

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = dataclass(frozen=True)(cls)


def pack(message: Message) -> tuple[str, dict[str, Any]]:
    return type(message).__name__, vars(message)


def unpack(packed: tuple[str, dict[str, Any]]) -> Message:
    kind, fields = packed
    return _KINDS[kind](**fields)


def encode(message: Message) -> bytes:
    return bytes(msgpack.packb(pack(message)))


class Closed(Exception):
    """The other process has gone."""


class Channel:
    """Under gevent, waiting yields to other greenlets."""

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

    def send(self, message: Message) -> None:
        """A message to a process that has gone is lost; `receive` tells of that."""
        with suppress(OSError), self._sending:
            self.socket.sendall(encode(message))

    def receive(self, timeout_s: float | None = None) -> Message | None:
        """The next message, or None if nothing comes for `timeout_s`."""
        while not self._arrived:
            try:
                if timeout_s is not None and not self._readable(timeout_s):
                    return None
                data = self.socket.recv(1 << 17)
            except OSError as error:
                raise Closed from error
            if not data:
                raise Closed
            self._unpacker.feed(data)
            self._arrived.extend(map(unpack, self._unpacker))
        return self._arrived.popleft()

    def _readable(self, timeout_s: float) -> bool:
        # `select` refuses a descriptor above 1,023.
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    def close(self) -> None:
        self.socket.close()
