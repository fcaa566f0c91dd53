"""Limits on silence and on the total, however the server is reached, and in a process that was paused."""

import itertools
import time

import pytest

from actors.dispatch.endings import Lost, Metered
from orchestrator import Agent, ModelSettings
from orchestrator.providers import exchange, time_limits
from orchestrator.testing import SimulatedProvider, Stall
from tests.providers.loopback import STALL, chunk, head
from tests.providers.simulated import ending_from
from tests.providers.wire import MODELS, Watcher, chat_chunk, sse, stream

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]
TEXT, END = stream("openai-chat", "Hello")
LIMITS_SECONDS = (0.1, 0.5, 3, 15)  # A test takes the first that a busy machine can keep up with.


async def test_a_stream_outlasts_the_default_limit_while_it_has_output(server, url, ask, monkeypatch):
    monkeypatch.setattr(time_limits, "KEEP_ALIVE_FACTOR", 2)
    thought = chunk(sse(chat_chunk(reasoning="Hm.")))
    for seconds in LIMITS_SECONDS:
        monkeypatch.setattr(exchange, "SILENCE_SECONDS", seconds)
        server.scripts = [[head(), *[thought, seconds / 4] * 14, chunk(TEXT + END), chunk()]]
        if isinstance(ending := await ask(url=url, watcher=(watcher := Watcher())), Metered):
            break
    assert (type(ending), watcher.seen[-1]) == (Metered, "Hello")
    assert watcher.arrivals > 2


@pytest.mark.parametrize(
    ("setting", "then", "said"),
    [
        ("silence_seconds", lambda: [STALL], "was silent for"),
        ("timeout_seconds", lambda: itertools.cycle([chunk(TEXT), 0.02]), "timeout_seconds sets that limit"),
    ],
    ids=["silence", "total"],
)
async def test_each_limit_ends_a_request_and_is_named(server, url, ask, setting, then, said):
    for seconds in LIMITS_SECONDS:
        server.scripts = [itertools.chain([head(), chunk(TEXT)], then())]
        ending = await ask(url=url, watcher=(watcher := Watcher()), **{setting: seconds})
        if len(watcher.seen) > 2:
            break
    assert (type(ending), ending.failure.kind, said in ending.failure.message) == (Lost, "timeout", True)


async def test_a_total_that_is_set_allows_silence_for_as_long(server, ask, monkeypatch):
    monkeypatch.setattr(exchange, "SILENCE_SECONDS", 0.01)
    server.scripts = [[head(), 0.1, chunk(TEXT + END), chunk()]]
    assert isinstance(await ask(timeout_seconds=3600), Metered)
    server.scripts = [[head(), STALL]]
    assert (await ask()).failure.kind == "timeout"


def test_a_fallback_named_alone_has_the_agent_s_limits():
    limits = ModelSettings(timeout_seconds=90, silence_seconds=5)
    assert Agent("openai:first", settings=limits).related("gemini:second").settings == limits


@pytest.mark.parametrize("model", MODELS.values())
async def test_keep_alives_alone_end_too(model, monkeypatch):
    monkeypatch.setattr(time_limits, "KEEP_ALIVE_FACTOR", 1.5)
    with SimulatedProvider(Stall(after="opening", keep_alive_seconds=0.01)) as simulated:
        for seconds in LIMITS_SECONDS:
            if "only keep-alives" in (await ending_from(simulated, model, silence_seconds=seconds)).failure.message:
                return
    pytest.fail("Keep-alives were taken for silence.")


@pytest.mark.parametrize("setting", ["timeout_seconds", "silence_seconds"])
async def test_a_process_that_was_paused_past_a_limit_reads_what_has_come(server, url, ask, setting):
    long = stream("openai-chat", *["word " * 2_000] * 30)[0]
    for seconds in LIMITS_SECONDS[:3]:
        server.scripts, watcher = [[head(), chunk(TEXT), 0.01, chunk(long + END), chunk()]], Watcher()
        watcher.answering = lambda request_id, seconds=seconds: time.sleep(seconds + 0.1)
        if isinstance(ending := await ask(url=url, watcher=watcher, **{setting: seconds}), Metered):
            break
    assert isinstance(ending, Metered)
    assert len(ending.reply.text) == 300_005
