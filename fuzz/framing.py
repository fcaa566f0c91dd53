"""Bedrock's frames, the gateway's requests and a typed answer in pieces: where the bytes are split changes nothing."""

import struct
from zlib import crc32

from fuzz.streams import pieces
from orchestrator import TextDelta
from orchestrator.gateway.client import _Requests
from orchestrator.gateway.refusal import Refusal
from orchestrator.providers.aws_frames import Unframer
from orchestrator.running.partial_output import PartialOutputs
from orchestrator.serialise import to_json
from orchestrator.testing.wire.bedrock_invoke import KEEP_ALIVE


def frame_seeds():
    """A seed is the length of the headers in one byte, and all between a frame's prelude and its checksum."""
    event = KEEP_ALIVE[7:8] + KEEP_ALIVE[12:-4]
    headers = b"\x0d:message-type\x07\x00\x09exception\x0f:exception-type\x07\x00\x13throttlingException"
    return [event, bytes([len(headers)]) + headers + b'{"message": "Slow down."}']


def check_frames(data):
    """The checksums are made right, or nothing would get past them."""
    frame = struct.pack(">II", 16 + len(data[1:]), data[0] if data else 0)
    frame += crc32(frame).to_bytes(4) + data[1:]
    frame += crc32(frame).to_bytes(4)
    assert _unframed([frame * 2]) == _unframed(pieces(frame * 2))


def _unframed(chunks):
    unframer = Unframer()
    try:
        return [event for chunk in chunks for event in unframer.pieces(chunk)]
    except Exception:  # The exchange takes any of them as a cut stream.
        return None


def request_seeds():
    head = b"POST /openai/v1/responses?a=1 HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k\r\n"
    sized, chunked = b"Content-Length: 2\r\n\r\n{}", b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nA: b\r\n\r\n"
    return [head + sized + head + chunked, b"GET / HTTP/1.0\r\n\r\n"]


def check_requests(data):
    whole, split = _requests([data]), _requests(pieces(data))
    assert whole == split or b"upgrade" in data.lower() or b"CONNECT" in data  # What follows those is dropped.


def _requests(chunks):
    requests = _Requests()
    try:
        for chunk in filter(None, chunks):
            requests.feed(chunk)
    except Refusal:
        return None
    return [(each.method, each.target, each.headers, each.body) for each in requests.arrived if each.is_whole]


def partial_seeds():
    answer = b'{"line": 7, "weight": 0.5, "notes": ["a\\u00e9]", "\\ud83d\\ude00"], "more": {"a": null}}'
    return [answer, b"Here:\n```json\n%b\n```\n" % answer]


def check_partial(data):
    outputs = PartialOutputs("s", {"type": "object"})
    shown = [outputs.after(TextDelta("s", piece.decode(errors="replace"))) for piece in pieces(data)]
    for event in filter(None, shown):
        assert isinstance(event.value, dict)
        to_json(event)
