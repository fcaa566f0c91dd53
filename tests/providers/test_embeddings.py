"""The usage of an embeddings reply, which may be far larger than any other."""

import json
import tracemalloc

import pytest

from actors.dispatch.endings import Failure, Lost, Metered
from actors.usage import Usage
from orchestrator.providers.decoders.embeddings import EmbeddingsDecoder

USAGE = {"prompt_tokens": 1_234, "total_tokens": 1_234}


def ending_of(pieces, interruption=None):
    decoder = EmbeddingsDecoder("", 0)
    for piece in pieces:
        decoder.feed(piece)
    return decoder.finish(interruption)[1]


def replies(numbers):
    vector = [0.123456] * numbers
    data = [{"object": "embedding", "index": 0, "embedding": vector}]
    yield json.dumps({"data": data, "model": "m", "usage": USAGE}, indent=1).encode()
    yield json.dumps({"model": "m", "usage": USAGE, "data": data}).encode()
    yield json.dumps({"embeddings": [{"values": vector}], "usageMetadata": {"promptTokenCount": 1_234}}).encode()


@pytest.mark.parametrize("numbers", [1, 1_630, 2_500, 3_270, 50_000])
@pytest.mark.parametrize("size", [7, 16_384, 10**6])
def test_the_usage_is_found_at_either_end_however_the_reply_arrives(numbers, size):
    for reply in replies(numbers):
        ending = ending_of(reply[at : at + size] for at in range(0, len(reply), size))
        assert (type(ending), ending.usage) == (Metered, Usage(1_234))
        assert ending.served_model == ("m" if b'"model"' in reply else "")


@pytest.mark.parametrize("numbers", [1, 50_000])
def test_a_reply_that_is_cut_or_has_no_usage_is_lost(numbers):
    for reply in replies(numbers):
        assert isinstance(ending_of([reply[: len(reply) * 9 // 10]]), Lost)
        assert isinstance(ending_of([reply[:-1]], Failure("stream_cut", "Cut.")), Lost)
        assert ending_of([reply.replace(b"usage", b"other")]).failure.kind == "usage_missing"
        assert isinstance(ending_of([reply.replace(b"1234", b'"many"')]), Lost)


def test_a_reply_of_130_mb_is_read_in_little_memory():
    piece, last = b"0.123456789," * 5_000, b'0]}],"model":"m","usage":%b}' % json.dumps(USAGE).encode()
    tracemalloc.start()
    try:
        ending = ending_of([b'{"data":[{"embedding":[', *[piece] * 2_200, last])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (ending.usage, peak < 500_000) == (Usage(1_234), True)
