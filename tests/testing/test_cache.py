import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import anyio.to_thread
import pytest

from orchestrator.testing import SimulatedProvider, cache

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def block(tokens, letter="a", **mark):
    return {"type": "text", "text": letter * 4 * tokens, **mark}


def send(client, content=None, **fields):
    """Uncached input, cache reads and cache writes."""
    fields = {"model": "m", "messages": [{"role": "user", "content": content}], **fields}
    with client.messages.stream(max_tokens=100, **fields) as stream:
        usage = stream.get_final_message().usage
    return usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens


def client_of(provider):
    return anthropic.Anthropic(base_url=provider.base_url("anthropic:m"), api_key="key", max_retries=0)


@pytest.fixture
def provider():
    with SimulatedProvider("ok") as provider:
        yield provider


@pytest.fixture
def client(provider):
    with client_of(provider) as client:
        yield client


def test_a_prefix_is_written_once_then_read(provider, client):
    assert send(client, [block(2000, **MARK), block(10, "b")]) == (10, 0, 2000)
    assert send(client, [block(2000, **MARK), block(10, "c")]) == (10, 2000, 0)
    assert [request.microusd for request in provider.requests] == [30 + 7500 + 15, 30 + 600 + 15]


def test_nothing_is_cached_without_a_breakpoint_or_under_the_minimum(client):
    assert send(client, [block(1023, **MARK)]) == send(client, [block(1023, **MARK)]) == (1023, 0, 0)
    assert send(client, [block(1024, **MARK)]) == (0, 0, 1024)
    assert send(client, [block(1024)]) == (1024, 0, 0)


def test_entries_are_written_only_at_breakpoints(client):
    send(client, [block(2000), block(10, "b", **MARK)])
    assert send(client, [block(2000), block(10, "c", **MARK)]) == (0, 0, 2010)


@pytest.mark.parametrize(("added", "expected"), [(19, (0, 2000, 19)), (20, (0, 0, 2020))])
def test_a_breakpoint_looks_back_twenty_positions(client, added, expected):
    send(client, [block(2000, **MARK)])
    assert send(client, [block(2000), *[block(1)] * (added - 1), block(1, **MARK)]) == expected


def test_a_run_of_calls_or_results_is_one_position(client):
    send(client, [block(2000, **MARK)])
    calls = [{"type": "tool_use", "id": f"c{n}", "name": "f", "input": {}} for n in range(30)]
    results = [{"type": "tool_result", "tool_use_id": f"c{n}", "content": "ok"} for n in range(30)]
    turns = [("user", [block(2000)]), ("assistant", calls), ("user", results)]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert send(client, messages=messages, **MARK) == (0, 2000, 60)


def test_a_change_spoils_its_own_level_and_the_later_ones(client):
    def tools(letter):
        return [{"name": "f", "description": letter * 7997, "input_schema": {}, **MARK}]

    fields = {"tools": tools("t"), "system": [block(300, "s", **MARK)], "content": [block(40, **MARK)]}
    assert send(client, **fields) == (0, 0, 2340)
    assert send(client, **fields | {"tool_choice": {"type": "any"}}) == (0, 2300, 40)
    assert send(client, **fields | {"system": [block(300, "z", **MARK)]}) == (0, 2000, 340)
    assert send(client, **fields | {"tools": tools("z")}) == (0, 0, 2340)
    assert send(client, **fields | {"model": "other"}) == (0, 0, 2340)


def test_an_entry_is_readable_only_once_its_response_has_begun():
    begin = threading.Event()

    async def script(request):
        await anyio.to_thread.run_sync(begin.wait, 240)
        return "ok"

    content = [block(2000, **MARK)]
    with SimulatedProvider(script) as provider, client_of(provider) as client, ThreadPoolExecutor() as pool:
        together = [pool.submit(send, client, content) for _ in range(3)]
        provider.wait_for_requests(3)
        begin.set()
        assert [future.result() for future in together] == [(0, 0, 2000)] * 3
        assert send(client, content) == (0, 2000, 0)


def test_entries_expire_unless_they_are_used(provider, client, monkeypatch):
    def send_at(seconds):
        monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: seconds))
        return send(client, [block(2000, **HOUR), block(100, **MARK)])

    assert send_at(0) == (0, 0, 2100)
    assert provider.invoice_microusd == 2000 * 6 + 375 + 15
    assert send_at(299) == send_at(598) == (0, 2100, 0)
    assert send_at(899) == (0, 2000, 100)
    assert send_at(4500) == (0, 0, 2100)


@pytest.mark.parametrize(
    ("content", "message"),
    [([block(1, **MARK)] * 5, "A maximum of 4 blocks"), ([block(1, **MARK), block(1, **HOUR)], "must not come after")],
)
def test_bad_breakpoints_are_refused(client, content, message):
    send(client, [block(1, **MARK)] * 4)
    with pytest.raises(anthropic.BadRequestError, match=message):
        send(client, content)
