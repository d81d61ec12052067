"""Our own messages: in a classic frame, the code byte 0x10 and then one MessagePack value."""

import msgspec

from makespan.model.decisions import Decision
from makespan.model.events import Event
from makespan.model.job import ClientInfo
from makespan.protocol.framing import ProtocolError, frame

NATIVE_CODE = b"\x10"
VERSION = 1


class _Message(msgspec.Struct, tag_field="type", omit_defaults=True):
    pass


class Hello(_Message, tag="hello"):
    """Opens a connection. Without `client` it is an operator's, which only asks questions."""

    version: int
    token: str = ""
    client: ClientInfo | None = None


class Events(_Message, tag="events"):
    """One batch, which costs the service one round of decisions."""

    events: list[Event]


class Ping(_Message, tag="ping"):
    pass


class Welcome(_Message, tag="welcome"):
    version: int
    policy: str
    keeps_runs: bool = False
    # The service's profiling variables, which decide for every job on it.
    environment: dict[str, str] = {}


class Refused(_Message, tag="refused"):
    """The last message on a connection."""

    reason: str


class Decisions(_Message, tag="decisions"):
    decisions: list[Decision]


class Pong(_Message, tag="pong"):
    pass


Request = Hello | Events | Ping
Reply = Welcome | Refused | Decisions | Pong

_request_decoder: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_reply_decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(message: Request | Reply) -> bytes:
    """One whole frame."""
    return frame(NATIVE_CODE + msgspec.msgpack.encode(message))


def decode_request(payload: bytes) -> Request:
    try:
        return _request_decoder.decode(_body(payload))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from error


def decode_reply(payload: bytes) -> Reply:
    try:
        return _reply_decoder.decode(_body(payload))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from error


def _body(payload: bytes) -> memoryview:
    if not payload.startswith(NATIVE_CODE):
        raise ProtocolError("the peer does not speak makespan's protocol")
    return memoryview(payload)[1:]
