"""The connections of clients, the hub and agents."""

import asyncio
import contextlib
import socket
from collections import deque

from makespan.model.job import Endpoint
from makespan.profilers.messages import Hello, Message, decode, encode
from makespan.protocol.framing import MAX_FRAME_BYTES, FrameParser, ProtocolError


class Channel:
    """Messages over an asyncio stream. Every way that it can fail is an `OSError`."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, limit_bytes: int = MAX_FRAME_BYTES
    ) -> None:
        self.parser = FrameParser(limit_bytes)
        self._reader, self._writer = reader, writer
        self._payloads: deque[bytes] = deque()
        with contextlib.suppress(OSError, AttributeError):  # notice a host that vanished, within minutes
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    @classmethod
    async def dial(cls, hub: Endpoint, timeout_s: float = 10.0) -> "Channel":
        channel = cls(*await asyncio.wait_for(asyncio.open_connection(hub.host, hub.port), timeout_s))
        channel.send(Hello(hub.token))
        return channel

    def send(self, message: Message, call: int = 0) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message, call))

    async def receive(self) -> tuple[int, Message]:
        while not self._payloads:
            if not (data := await self._reader.read(1 << 16)):
                raise ConnectionError("the connection was closed")
            try:
                self._payloads.extend(self.parser.feed(data))
            except ProtocolError as error:
                raise ConnectionError(str(error)) from error
        return decode(self._payloads.popleft())

    def close(self) -> None:
        self._writer.close()
