"""What a request asks of the record doesn't grow with what the record holds, and an idle stream is kept alive."""

import json
from collections import Counter
from functools import partial
from itertools import count

import pytest

from benchmarks.interfaces._round_trips import CountingRelay
from orchestrator import Agent, tool
from orchestrator.record.sql import Sql
from orchestrator.server import event_stream
from orchestrator.testing import Call, Say
from tests.server.chat.test_history import message, numbered
from tests.server.serving import LONG_TEXT, MODEL, events_of, text_of, workers

pytestmark = pytest.mark.anyio


@pytest.fixture
def asked(monkeypatch):
    """The queries made and the rows that they gave, but for the relay's look for cancellations."""
    counts, query = Counter(), Sql.query

    def counted(sql, statement, parameters=()):
        rows = query(sql, statement, parameters)
        if "cancelling = 1" not in statement:
            counts.update(queries=1, rows=len(rows))
        return rows

    monkeypatch.setattr(Sql, "query", counted)
    return counts


class Page:
    """A chat that posts all its messages, as `useChat` does."""

    def __init__(self, client):
        self.client, self.messages, self.numbers = client, [], count(0, 2)

    async def post(self, messages, **more):
        response = await self.client.send("POST", "/chat", {"id": "chat", "messages": messages, **more})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    async def say(self, text):
        self.messages.append(message(text, f"m{next(self.numbers)}"))
        chunks = await self.post(self.messages)
        self.messages.append(message(said(chunks), chunks[0]["messageId"], "assistant"))
        return chunks


def said(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


@pytest.mark.parametrize(("way", "most_queries"), [("runs", 3), ("chat", 7)])
async def test_a_late_turn_reads_no_more_than_an_early_one(tmp_path, record, asked, way, most_queries):
    async with workers(tmp_path, "Hi.", orchestrator={"record": record.location}, run_jobs=False) as (_, client):
        page, runs, costs = Page(client), f"{await client.session()}/runs", []
        for _ in range(12):
            asked.clear()
            await (page.say("Hello.") if way == "chat" else client.post(runs, prompt="Hello.", mode="wait"))
            costs.append(dict(asked))
        assert costs[-1] == costs[3] and costs[-1]["queries"] <= most_queries, costs


async def test_a_long_chat_is_still_judged_by_all_its_turns(tmp_path):
    async with workers(tmp_path, numbered(), 2) as (provider, first, second):
        page = Page(first)
        for text, page.client in zip("abcd", [first, second] * 2, strict=True):
            chunks = await page.say(text)
        assert said(chunks) == "4: a+b+c+d"
        assert float((await first.get("/chat/chat"))["cost"]["cost_usd"]) == float(provider.invoice_usd)
        assert chunks[-1]["messageMetadata"]["cost"]["cost_usd"] == float(provider.invoice_usd)

        assert said(await page.post(page.messages[:3])) == said(await page.post(page.messages[2:3])) == "2: a+b"
        for messages in ([*page.messages[:4], message("Late.", "new")], [*page.messages, message("Other.", "m2")]):
            assert await first.refusal("POST", "/chat", {"id": "chat", "messages": messages}) == (409, "chat_changed")
        assert len(provider.requests) == 4

        page.messages[2:] = [message("B", "m2")]
        chunks = await page.post(page.messages, messageId="m2")
        page.messages.append(message("", chunks[0]["messageId"], "assistant"))
        assert [said(await page.say(text)) for text in "CD"] == ["6: a+B+C", "7: a+B+C+D"]
        stored = (await second.get("/chat/chat"))["messages"]
        assert [each["id"] for each in stored] == [each["id"] for each in page.messages]
        assert '"7: a+B+C+D"' in (await first.send("GET", "/chat/chat/stream")).text


@pytest.mark.parametrize("earlier", [7, {}, {"id": 7}, {"id": None, "role": "user", "parts": []}])
async def test_an_earlier_message_needs_an_id(tmp_path, earlier):
    async with workers(tmp_path, "Hi.") as (_, client):
        body = {"id": "chat", "messages": [earlier, message("Hello.")]}
        assert await client.refusal("POST", "/chat", body) == (422, "invalid_request")


async def test_a_call_that_needs_approval_is_announced_once(tmp_path):
    @tool(approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""

    async with workers(tmp_path, Call("refund", order=7), agents={"clerk": Agent(MODEL, tools=[refund])}) as (
        _,
        client,
    ):
        kinds = [chunk["type"] for chunk in await Page(client).say("Refund.")]
        assert [kind for kind in kinds if kind.startswith("tool-")] == ["tool-input-available", "tool-approval-request"]


async def test_an_idle_stream_is_pinged_and_loses_nothing(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(event_stream, "PING_SECONDS", 0.001)
    async with workers(tmp_path, Say(LONG_TEXT, chunks=30, gate=gate)) as (_, client):
        url, body = f"{client.url}{await client.session()}/runs", {"prompt": "Hello.", "mode": "stream"}
        async with client.http.stream("POST", url, json=body, headers=client.headers) as response:
            received = b""
            async for data in response.aiter_bytes():
                received += data
                if received.count(b": ping\n\n") > 20:
                    gate.set()
        events = [event async for event in events_of(type(response)(200, content=received))]
        assert text_of(events) == LONG_TEXT
        assert [event.id for event in events] == [*map(str, range(1, len(events))), "end"]


async def test_a_served_turn_takes_few_round_trips_to_postgresql(tmp_path, postgres, monkeypatch):
    # On a busy machine, the timers would add their own.
    monkeypatch.setattr("actors.budget.supervisor.POLL_SECONDS", 600)
    monkeypatch.setattr("orchestrator.server.relay.TICK_SECONDS", 600)
    counts = []
    with CountingRelay(postgres.location) as relay:
        async with workers(tmp_path, "Hi.", orchestrator={"record": relay.url}, run_jobs=False) as (_, client):
            runs = partial(client.post, f"{await client.session()}/runs")
            for say in (lambda text: runs(prompt=text), Page(client).say):
                for _ in range(3):
                    before = relay.round_trips
                    await say("Hello.")
                counts.append(relay.round_trips - before)
    assert counts[0] <= 17 and counts[1] <= 21, counts
