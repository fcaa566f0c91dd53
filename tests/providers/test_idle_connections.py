"""A connection is used again only at an age that its server has shown to be safe."""

import pytest

from actors.dispatch.endings import Lost, Metered
from orchestrator.providers import connections, idle_limit
from tests.providers.loopback import HANG_UP, response
from tests.providers.wire import stream

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]
BODY = stream("openai-chat", "Hello")
WHOLE = response(*BODY)


@pytest.fixture
def reuses(server, url, ask, monkeypatch):
    """Asks after so many seconds, and says whether that took an old connection."""
    now = 0.0
    monkeypatch.setattr(connections, "monotonic", lambda: now)

    async def reuses(after, ending=Metered):
        nonlocal now
        now, before = now + after, server.connections
        assert isinstance(await ask(url=url), ending)
        return server.connections == before

    return reuses


async def test_an_age_is_trusted_once_an_older_connection_was_seen_open(reuses):
    ages = (0, 0.4, 1.95, 1.3, 1.9, 3.9, 4.1)  # The connection that was passed over at 1.95 vouches for the later ones.
    assert [await reuses(age) for age in ages] == [False, True, False, True, True, True, False]


async def test_a_close_that_is_seen_halves_the_age_for_a_while(server, reuses):
    await reuses(0)
    server.scripts = [[*WHOLE, HANG_UP], WHOLE]
    await reuses(60)
    assert await server.disconnects()
    assert await server.disconnects()
    assert [await reuses(age) for age in (2.2, 1, 1.95)] == [False, True, False]
    await reuses(idle_limit.LESSON_SECONDS)
    assert await reuses(1.95)


async def test_a_request_that_crosses_a_close_is_lost_and_teaches_too(server, reuses):
    server.scripts = [WHOLE, [HANG_UP], WHOLE]
    await reuses(0)
    assert await reuses(0.4, Lost)
    assert [await reuses(age) for age in (0, 0.1, 0.3)] == [False, True, False]


async def test_a_server_that_answers_only_once_on_a_connection_gets_new_ones(server, reuses):
    server.scripts = [*[WHOLE, [HANG_UP]] * 3, WHOLE]
    assert [await reuses(0, ending) for ending in (Metered, Lost) * 3] == [False, True] * 3
    assert [await reuses(0) for _ in range(2)] == [False, False]


async def test_an_announced_timeout_is_heeded(server, reuses):
    server.scripts = [response(*BODY, keep_alive="timeout=2, max=100")]
    assert [await reuses(age) for age in (0, 60, 0.9, 1.1)] == [False, False, True, False]


async def test_a_close_that_the_response_announced_teaches_nothing(server, reuses):
    server.scripts = [[*response(*BODY, connection="close"), HANG_UP], WHOLE]
    assert [await reuses(age) for age in (0, 0.01, 0.4)] == [False, False, True]
