import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from makespan.protocol.framing import FrameParser, ProtocolError, frame


def test_a_frame_is_a_little_endian_length_and_the_payload():
    assert frame(b"x" * 258) == b"\x02\x01\0\0\0\0\0\0" + b"x" * 258


@given(st.lists(st.binary(max_size=40), max_size=8), st.lists(st.integers(0, 400), max_size=30))
def test_payloads_do_not_depend_on_where_the_stream_is_cut(payloads, cuts):
    stream = b"".join(map(frame, payloads))
    for edges in ([0, *sorted(cuts), len(stream) + 400], range(len(stream) + 1)):
        parser = FrameParser()
        found = [each for start, end in itertools.pairwise(edges) for each in parser.feed(stream[start:end])]
        assert found == payloads
        assert parser.buffered_bytes == 0


@given(
    st.lists(st.binary(max_size=30) | st.integers(0, 40).map(lambda n: n.to_bytes(8, "little")), max_size=20)
)
def test_any_stream_is_refused_or_held_within_the_limit(chunks):
    parser = FrameParser(max_frame_bytes=32)
    for chunk in chunks:
        try:
            assert all(len(payload) <= 32 for payload in parser.feed(chunk))
        except ProtocolError:
            return
        assert parser.buffered_bytes < 8 + 32


def test_an_oversized_frame_is_refused_from_its_length_alone():
    parser = FrameParser(max_frame_bytes=100)
    assert list(parser.feed(frame(bytes(100)))) == [bytes(100)]
    with pytest.raises(ProtocolError, match="101 bytes exceeds the limit of 100"):
        list(parser.feed((101).to_bytes(8, "little")))
