import gzip
import tracemalloc
import zlib

import pytest

from actors.dispatch.endings import Lost, Metered, Rejected
from tests.providers.loopback import response
from tests.providers.wire import MODELS, stream

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]
TEXT, END = stream("openai-chat", "Hello" * 40_000)
PACKED = gzip.compress(TEXT + END)


@pytest.mark.parametrize(
    ("encoding", "pieces"),
    [
        ("gzip", [PACKED[at : at + 7] for at in range(0, len(PACKED), 7)]),
        ("GZIP", [gzip.compress(TEXT) + gzip.compress(END)]),
        ("deflate", [zlib.compress(TEXT + END)]),
    ],
    ids=["in pieces", "two members", "deflate"],
)
async def test_a_compressed_reply_is_read_and_keeps_its_connection(server, url, ask, encoding, pieces):
    server.scripts = [response(*pieces, content_encoding=encoding)]
    assert [len((await ask(url=url)).reply.text) for _ in range(2)] == [200_000] * 2
    assert server.connections == 1


async def test_a_compressed_error_is_a_rejection(server, ask):
    server.scripts = [response(gzip.compress(b'{"error": {"message": "No"}}'), status=429, content_encoding="gzip")]
    assert isinstance(await ask(), Rejected)


@pytest.mark.parametrize("damage", [lambda body: body[:-8], lambda body: b"junk" + body], ids=["cut", "damaged"])
async def test_a_body_that_does_not_inflate_whole_is_lost(server, ask, damage):
    server.scripts = [response(damage(gzip.compress(b"".join(stream("gemini", "Hello")))), content_encoding="gzip")]
    assert isinstance(await ask(MODELS["gemini"]), Lost)


@pytest.mark.parametrize(("status", "start", "ending"), [(200, b"data: ", Lost), (503, b"", Lost), (200, END, Metered)])
async def test_a_body_that_inflates_to_a_gigabyte_takes_little_memory(server, ask, status, start, ending):
    bomb = gzip.compress(start) + gzip.compress(b"0" * 2**22) * 256
    server.scripts = [response(bomb, status=status, content_encoding="gzip")]
    tracemalloc.start()
    try:
        assert isinstance(await ask(), ending)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
