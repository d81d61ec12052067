"""Messages between a job's processes and the session that collects their records."""

import msgspec

from makespan.protocol.framing import ProtocolError, frame

# How long a program that kills one of its processes waits for that one's last records.
HURRIED_DRAIN_S = 0.25


class _Message(msgspec.Struct, array_like=True):
    pass


class Join(_Message, tag="join"):
    token: str


class Lines(_Message, tag="lines"):
    """Encoded by the sender, so that the session only appends them."""

    by_table: dict[str, bytes]


class AskTime(_Message, tag="ask-time"):
    pass


class Time(_Message, tag="time"):
    now_ns: int


class Drain(_Message, tag="drain"):
    """From the session: send what you have. The sender answers with the same message once it has."""

    round: int


class AskDrain(_Message, tag="ask-drain"):
    """From a process that is about to kill another. The session drains all, and then hangs up."""


Message = Join | Lines | AskTime | Time | Drain | AskDrain
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return frame(msgspec.msgpack.encode(message))


def decode(payload: bytes) -> Message:
    try:
        return _decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from error
