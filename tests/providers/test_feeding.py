"""Reading a connection through a callback, with TLS and without. The transport's tests cover the usual replies."""

import asyncio
import os
import select
import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from anyio.to_thread import run_sync

from orchestrator.providers import poller
from orchestrator.providers.poller import Poller
from orchestrator.providers.post import Post
from orchestrator.providers.slot import Server, Slot
from orchestrator.providers.tcp import Tcp
from orchestrator.providers.time_limits import TimeLimits
from orchestrator.providers.tls import Tls
from tests.providers.loopback import certificate

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]


@contextmanager
def connected(poller=None):
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with closing(Tcp(ours, poller or Poller())) as tcp, theirs:
        yield tcp, theirs


@pytest.fixture
async def ends():
    with connected() as pair:
        yield pair


@pytest.fixture
async def secured(ends, tmp_path):
    serving, trusted = certificate(tmp_path, "localhost")
    trusting = ssl.create_default_context(cafile=trusted)
    serving.verify_mode, serving.post_handshake_auth, trusting.post_handshake_auth = ssl.CERT_OPTIONAL, True, True
    with serving.wrap_socket(ends[1], server_side=True, do_handshake_on_connect=False) as server:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_sync, server.do_handshake)
            tls = await Tls.over(ends[0], trusting, "localhost")
        yield tls, server


async def test_a_cancelled_wait_loses_nothing_and_reads_no_more(ends):
    (tcp, theirs), taken = ends, []
    theirs.send(b"one")
    with anyio.CancelScope() as scope:

        def take(data):
            taken.append(data)
            scope.cancel()
            theirs.send(b"two")

        await tcp.feed(take)
    await anyio.wait_all_tasks_blocked()
    assert (taken, await tcp.feed(bytes)) == ([b"one"], b"two")


async def test_what_the_reader_raises_reaches_its_task(ends):
    ends[1].send(b"one")
    with pytest.raises(ZeroDivisionError):
        await ends[0].feed(lambda data: 1 / 0)


async def test_an_error_that_no_future_can_carry_also_reaches_its_task(ends):
    ends[1].send(b"one")
    ends[1].close()
    with pytest.raises(RuntimeError, match="StopIteration"):
        await ends[0].feed(lambda data: next(iter(())))


def test_the_reader_can_use_anyio_on_a_loop_that_anyio_did_not_start():
    async def read(take):
        with connected() as (tcp, theirs):
            theirs.send(b"one")
            return await tcp.feed(take)

    assert isinstance(asyncio.run(read(lambda data: anyio.Event())), anyio.Event)
    assert asyncio.run(read(lambda data: anyio.current_time())) > 0


async def test_busy_connections_take_turns_with_each_other_and_with_the_loop(monkeypatch):
    """Each round is over after one read, and each reader sees the context variables of its own task."""
    monkeypatch.setattr(poller, "ROUND_SECONDS", -1)
    shared, name, order, start = Poller(), ContextVar("name"), [], []

    async def read(own_name):
        name.set(own_name)
        with connected(shared) as (tcp, theirs):
            start.append(theirs)
            await tcp.feed(lambda data: order.append(name.get()) or (theirs.send(data) and order.count(own_name) == 5))

    async with anyio.create_task_group() as tasks:
        for each in "abc":
            tasks.start_soon(read, each)
        await anyio.wait_all_tasks_blocked()
        for theirs in start:
            theirs.send(b"x")
        while len(order) - order.count("-") < 15:
            order.append("-")
            await anyio.lowlevel.checkpoint()
    reads = "".join(order).replace("-", "")
    assert [sorted(reads[at : at + 3]) for at in range(0, 15, 3)] == [list("abc")] * 5
    assert max(map(len, "".join(order).split("-"))) < 3


async def test_an_idle_connection_that_was_hung_up_on_tells_its_next_reader(ends):
    tcp, theirs = ends
    theirs.send(b"one")
    await tcp.feed(bytes)
    theirs.close()
    await anyio.wait_all_tasks_blocked()
    assert tcp.is_readable()
    with pytest.raises(anyio.EndOfStream):
        await tcp.feed(bytes)


async def test_the_last_connection_to_close_leaves_no_descriptor_open():
    shared, before = Poller(), os.listdir("/dev/fd")
    for _ in range(2):
        with connected(shared) as (tcp, theirs), connected(shared):
            theirs.send(b"one")
            assert await tcp.feed(bytes) == b"one"
        assert os.listdir("/dev/fd") == before


async def test_megabytes_cross_tls_whole_in_both_directions(secured):
    (tls, server), sent, taken = secured, os.urandom(3 * 2**20), bytearray()

    def echo():
        with server.makefile("rb") as reader:
            server.sendall(reader.read(len(sent)))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_sync, echo)
        await tls.send(sent)
        await tls.feed(lambda data: taken.extend(data) or len(taken) == len(sent))
    assert taken == sent


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize(("end", "error"), [("alert", anyio.EndOfStream), ("damage", ssl.SSLError)])
async def test_records_that_arrive_with_the_end_of_tls_are_given_first(secured, end, error, pauses):
    """The server keeps its socket open, so only TLS tells of the end."""
    (tls, server), taken = secured, []
    server.sendall(b"one")
    server.sendall(b"two")
    if end == "damage":
        os.write(server.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
    else:
        server.setblocking(False)
        with suppress(ssl.SSLWantReadError):
            server.unwrap()
    with pytest.raises(error):
        while True:
            await tls.feed(lambda data: taken.append(data) or pauses)
    assert taken == [b"onetwo"]


async def test_a_server_that_asks_something_of_tls_in_a_reply_is_answered(secured):
    (tls, server), taken = secured, bytearray()

    def ask_and_wait():
        server.verify_client_post_handshake()
        server.sendall(b"one")
        was_answered = select.select([server], [], [], 30)[0]
        server.sendall(b"two" if was_answered else b"not")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_sync, ask_and_wait)
        await tls.feed(lambda data: taken.extend(data) or len(taken) == 6)
    assert taken == b"onetwo"


async def test_a_connection_whose_tls_ended_with_its_reply_is_not_used_again(tmp_path):
    """Such a server keeps its socket open until the client ends TLS too, and a request sent meanwhile would be lost."""
    (serving, trusted), (ours, theirs) = certificate(tmp_path, "localhost"), socket.socketpair()
    ours.setblocking(False)

    def answer_and_end():
        handshake.join()
        server.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        server.setblocking(False)
        with suppress(ssl.SSLWantReadError):
            server.unwrap()

    dialer = SimpleNamespace(connect=partial(run_sync, lambda: ours))
    listener = SimpleNamespace(sending=partial(run_sync, answer_and_end), responding=lambda *_: None)
    slot = Slot(Server("localhost", 443, dialer, Poller(), ssl.create_default_context(cafile=trusted)))
    with ours, serving.wrap_socket(theirs, server_side=True, do_handshake_on_connect=False) as server:
        (handshake := threading.Thread(target=server.do_handshake)).start()
        await slot.post(Post.to("https://localhost/", {}), bytes, listener, TimeLimits(60))
        assert not slot.is_connected
