"""Sends pickled messages over a socket. A stuck worker never blocks the training process."""

from __future__ import annotations

import pickle
import select
import socket
import struct
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 16
READABLE, WRITABLE = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)


class SelectPoller:
    """Stands in for `select.poll()` on Windows, which has only `select.select`."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}
        self.register, self.unregister = self._events.__setitem__, self._events.__delitem__

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        sending = [fd for fd, events in self._events.items() if events & WRITABLE]
        read, write, _ = select.select(list(self._events), sending, [], milliseconds / 1000)
        return [(fd, READABLE if fd in read else WRITABLE) for fd in {*read, *write}]


class Channel:
    """One end of a socket. The pool passes a `poller`, which says when to receive or flush."""

    def __init__(self, connection: socket.socket, poller: Any = None) -> None:
        self.socket, self.fd, self._poller = connection, connection.fileno(), poller
        self.unsent, self._received = bytearray(), bytearray()
        if poller is not None:
            connection.setblocking(False)
            poller.register(self.fd, READABLE)

    def send(self, message: Any) -> None:
        data, was_waiting = pickle.dumps(message, 5), bool(self.unsent)
        self.unsent += _LENGTH.pack(len(data))
        self.unsent += data
        self.flush(was_waiting)

    def flush(self, was_waiting: bool = True) -> None:
        """Send what the socket takes. The poller watches for room while anything is `unsent`."""
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will report it.
            self.unsent.clear()
        if was_waiting != bool(self.unsent) and self._poller is not None:
            self._poller.register(self.fd, READABLE | WRITABLE if self.unsent else READABLE)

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
        if self._poller is not None:
            self._poller.unregister(self.fd)
        # Shutting down reaches the peer even if some child process holds a copy of our end.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
