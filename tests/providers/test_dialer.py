import errno
import resource
import socket
from types import SimpleNamespace

import anyio
import pytest

from orchestrator.providers import dialer
from orchestrator.providers.dialer import Dialer

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]


@pytest.fixture
def name(monkeypatch):
    """A name for a listening socket. No lookup leaves the process."""
    real = socket.getaddrinfo

    def look_up(host, port, family=0, type=0, proto=0, flags=0):
        if host in ("provider.test", b"provider.test") and not flags & socket.AI_NUMERICHOST:
            name.lookups += 1
            host, port = name.listener.getsockname()
        return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    name = SimpleNamespace(lookups=0, listener=socket.create_server(("127.0.0.1", 0)), now=0.0)
    name.dialer = Dialer("provider.test", name.listener.getsockname()[1])
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(dialer, "monotonic", lambda: name.now)
    yield name
    name.listener.close()


async def reach(name):
    with await name.dialer.connect() as connected:
        assert connected.getpeername() == name.listener.getsockname()
        assert connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) and not connected.getblocking()


async def test_connections_made_at_once_share_one_lookup(name):
    async with anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(reach, name)
    assert name.lookups == 1


async def test_an_old_address_is_looked_up_again(name):
    await reach(name)
    name.now += dialer.ADDRESS_SECONDS
    await reach(name)
    assert name.lookups == 2


async def test_a_server_that_has_moved_is_found_in_the_same_attempt(name):
    await reach(name)
    with name.listener as old:
        name.listener = socket.create_server(("127.0.0.2", old.getsockname()[1]))
    await reach(name)
    assert name.lookups == 2


async def test_a_shortage_of_descriptors_is_raised_as_such_and_costs_no_lookup(name):
    await reach(name)
    name.now += dialer.ADDRESS_SECONDS - 1
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            await name.dialer.connect()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    name.now += 2
    await reach(name)
    assert (raised.value.errno, name.lookups) == (errno.EMFILE, 1)


async def test_a_cancelled_lookup_is_taken_over_by_one_of_those_who_waited(name):
    async def cancel(scope):
        scope.cancel()

    async with anyio.create_task_group() as tasks:
        with anyio.CancelScope() as first:
            for _ in range(20):
                tasks.start_soon(reach, name)
            tasks.start_soon(cancel, first)
            await name.dialer.connect()
    assert name.lookups <= 2


async def test_a_port_that_refuses_is_an_error_for_everyone(name):
    async def fail():
        with pytest.raises(OSError):
            await name.dialer.connect()

    name.listener.close()
    name.listener = socket.socket()
    name.listener.bind(("127.0.0.1", 0))
    name.dialer = Dialer("provider.test", name.listener.getsockname()[1])
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(fail)
