"""The classic framing: an 8-byte little-endian length, then that many bytes."""

import struct
from collections.abc import Iterator

MAX_FRAME_BYTES = 64 << 20
_LENGTH = struct.Struct("<Q")


class ProtocolError(Exception):
    """The peer sent something that no correct peer sends. Its connection cannot continue."""


def frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


class FrameParser:
    """Cuts a byte stream into payloads. An oversized frame is refused from its length alone."""

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.max_frame_bytes = max_frame_bytes
        self._buffer = bytearray()

    @property
    def buffered_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Take bytes and yield each payload that they complete. The limit may change between payloads."""
        self._buffer += data
        return self._payloads()

    def _payloads(self) -> Iterator[bytes]:
        buffer = self._buffer
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self.max_frame_bytes:
                raise ProtocolError(f"a frame of {length} bytes exceeds the limit of {self.max_frame_bytes}")
            end = _LENGTH.size + length
            if len(buffer) < end:
                return
            payload = bytes(buffer[_LENGTH.size : end])
            del buffer[:end]
            yield payload
