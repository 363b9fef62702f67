"""Whole messages over a socket. The trainer's end never blocks, whatever state the worker is in."""

from __future__ import annotations

import pickle
import socket
import struct
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 16


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, 5)
    return _LENGTH.pack(len(data)) + data


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, framed: bytes = b"") -> None:
        """Send what the socket takes, and keep the rest in `unsent`."""
        self.unsent += framed
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will report it.
            self.unsent.clear()

    def receive(self) -> list[Any]:
        """The messages that have arrived whole, perhaps none. EOFError once the peer is gone."""
        try:
            chunk = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise EOFError
        buffer = self._received
        buffer += chunk
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            with memoryview(buffer)[_LENGTH.size : end] as data:
                messages.append(pickle.loads(data))
            del buffer[:end]
        return messages

    def close(self) -> None:
        # Shutting down reaches the peer even if some child process holds a copy of our end.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
