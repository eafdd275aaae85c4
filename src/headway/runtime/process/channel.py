"""Messages over a socket that never blocks. Each process has its own, so a replaced one cannot be heard."""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable

_HEADER = struct.Struct("!Q")
_CHUNK = 1 << 18


class Channel:
    """Sends and receives pickled messages, each after its length. What cannot be sent yet waits in a buffer."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.set_inheritable(False)
        self._socket = connection
        self.descriptor = connection.fileno()
        self._incoming = bytearray()
        self._outgoing: deque[memoryview] = deque()
        self.closed = False

    @property
    def backlog(self) -> int:
        """The number of bytes that wait to be sent."""
        return sum(map(len, self._outgoing))

    def send(self, message: object) -> None:
        if not self.closed:
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._outgoing.append(memoryview(_HEADER.pack(len(data)) + data))
            self.flush()

    def flush(self) -> bool:
        """Send what the other side has room for, and return whether that was all."""
        while self._outgoing:
            try:
                sent = self._socket.send(self._outgoing[0])
                if rest := self._outgoing.popleft()[sent:]:
                    self._outgoing.appendleft(rest)
            except BlockingIOError:
                return False
            except OSError:
                self._outgoing.clear()
        return True

    def take(self) -> list[object]:
        """Return the messages that have arrived."""
        self._receive()
        messages = []
        while len(self._incoming) >= _HEADER.size:
            (length,) = _HEADER.unpack_from(self._incoming)
            end = _HEADER.size + length
            if len(self._incoming) < end:
                break
            with memoryview(self._incoming)[_HEADER.size : end] as data:
                messages.append(pickle.loads(data))
            del self._incoming[:end]
        return messages

    def close(self) -> None:
        self.closed = True
        self._outgoing.clear()
        self._socket.close()

    def _receive(self) -> None:
        """Move the bytes that have arrived into the buffer, and note if the other side has hung up."""
        while not self.closed:
            try:
                data = self._socket.recv(_CHUNK, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._incoming += data
            self.closed = not data


class LiveChannel(Channel):
    """A channel that the event loop keeps moving. `hung_up` is done once the other side has gone."""

    def __init__(self, connection: socket.socket, on_message: Callable[[object], None]) -> None:
        super().__init__(connection)
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self.hung_up: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(self.descriptor, self.deliver)

    def flush(self) -> bool:
        done = super().flush()
        if not done:
            self._loop.add_writer(self.descriptor, self.flush)
        elif not self.hung_up.done():
            self._loop.remove_writer(self.descriptor)
        return done

    def deliver(self) -> None:
        """Pass each message that has arrived to `on_message`."""
        for message in self.take():
            self._on_message(message)
        if self.closed:
            self.close()

    def close(self) -> None:
        if not self.hung_up.done():
            self._loop.remove_reader(self.descriptor)
            self._loop.remove_writer(self.descriptor)
            self.hung_up.set_result(None)
            super().close()
