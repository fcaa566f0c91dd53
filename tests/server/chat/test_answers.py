"""What the real AI SDK shows of an answer: live, after a cut, and after a reload."""

import threading

import anyio
import pytest

from orchestrator import Agent, Retry, WebSearch, tool
from orchestrator.hooks import Veto
from orchestrator.record import run_rows
from orchestrator.server import Limits, Offer
from orchestrator.testing import Call, Cut, Page, Reject, Say
from tests.server.chat.sdk import chatting
from tests.server.serving import LONG_TEXT, MODEL

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SHIPPED = "Your order shipped on Tuesday"
FOUND = ("find_order", {"number": 7}, "output-available", "Order 7: Tuesday.")


@tool
async def find_order(number: int) -> str:
    """Look an order up."""
    if number == 13:
        raise OSError("/srv/orders.db is locked")
    return f"Order {number}: Tuesday."


def offered(max_usd=None, **options):
    options = {"tools": [find_order], "retry": Retry(first_delay_seconds=0.001), "max_output_tokens": 1_000} | options
    return {"shop": Offer(Agent(MODEL, **options), max_usd=max_usd)}


async def test_text_reasoning_and_tools_are_shown_and_a_reload_has_them(tmp_path):
    calls = [Call("find_order", number=7), Call("find_order", number=13), Call.raw("find_order", '{"__proto__": 1}')]
    script = [Say("Let me look.", reasoning="They ask about 7.", calls=calls), SHIPPED, "You're welcome."]
    async with chatting(tmp_path, script, agents=offered()) as (provider, open_tab, _):
        tab = await open_tab()
        await tab.say("Order 7?")
        failed = [("find_order", given, "output-error", None) for given in ({"number": 13}, '{"__proto__": 1}')]
        answer = ["Let me look.", FOUND, *failed, SHIPPED]
        assert tab.shown == [["Order 7?"], [("reasoning", "They ask about 7."), *answer]]
        assert "/srv" not in str(tab.messages)
        await tab.say("Thanks.")
        assert (tab.status, tab.ending["outcome"]) == ("ready", "completed")
        assert tab.ending["cost"]["cost_usd"] == float(provider.invoice_usd)

        reloaded = await open_tab()
        assert reloaded.shown == [["Order 7?"], answer, ["Thanks."], ["You're welcome."]]
        assert [each["id"] for each in reloaded.messages] == [each["id"] for each in tab.messages]
        assert "/srv" not in str(reloaded.messages)
        assert (await reloaded.do("await chat.resumeStream()")).shown[-2:] == [["Thanks."], ["You're welcome."]]
        assert len(reloaded.messages) == 4


async def test_text_that_a_retry_voided_leaves_the_screen_live_and_on_resume(tmp_path, gate):
    second = threading.Event()
    script = [
        Say("Let me look.", calls=[Call("find_order", number=7)]),
        Cut("Your parcel left", reasoning="Hm.", gate=gate, chunks=1),
        Say(SHIPPED, gate=second),
    ]
    async with chatting(tmp_path, script, 2, offered()) as (_, open_tab, _, other):
        tab = await open_tab()
        await tab.begin("Order 7?", until="Your parcel left")
        early = await open_tab(other)
        await early.do("chat.resumeStream(); await shows('Your parcel left')")
        gate.set()
        late = await open_tab(other)
        await late.do("chat.resumeStream()")
        for each in (tab, early, late):
            await each.do("await shows('Your o')")
            assert each.status == "streaming"
            assert SHIPPED.startswith(each.shown[-1][2]) and len(each.shown[-1]) == 3
        second.set()
        for each in (tab, early, late):
            await each.do("await idle()")
            assert each.shown == [["Order 7?"], ["Let me look.", FOUND, SHIPPED]]
            assert not [screen for screen in each.screens if screen.count("Your") > 1]
        assert (tab.ending["cost"]["cost_usd"], tab.ending["cost"]["cost_status"]) == (None, "unknown")

        after = await open_tab(other)
        assert (await after.do("await chat.resumeStream()")).shown == tab.shown


@pytest.mark.parametrize("rejections", [1, 3])
async def test_a_typed_answer_that_was_rejected_leaves_the_screen_when_the_next_begins(tmp_path, gate, rejections):
    script = [*[Say("It is late.", reasoning="Hm.")] * rejections, Say('{"days": 12345}', gate=gate)]
    async with chatting(tmp_path, script, 2, offered(output=dict[str, int])) as (_, open_tab, _, other):
        tab = await open_tab()
        if rejections == 3:
            assert (await tab.say("How late?")).ending["reason"] == "invalid_output"
            await tab.do("chat.sendMessage(); await chat.clearError(); await shows('{')")
        else:
            await tab.begin("How late?", until="{")
        late = await (await open_tab(other, loads=False)).do("chat.resumeStream(); await shows('{')")
        assert tab.shown[-1] == late.shown[-1] == ['{"day']
        gate.set()
        assert (await tab.do("await idle()")).shown[-1] == ['{"days": 12345}']


async def test_a_reply_that_continues_a_cut_one_is_added_to_it(tmp_path, gate):
    script = [Say("Your order ", output_tokens=2_000), Say("shipped on Tuesday", gate=gate)]
    async with chatting(tmp_path, script, agents=offered()) as (_, open_tab, _):
        tab = await (await open_tab()).say("Order 7?")
        ((cut,), reason) = tab.shown[-1], tab.ending["reason"]
        await tab.do("chat.sendMessage(); await chat.clearError(); await shows('shippe')")
        assert (reason, tab.shown[-1]) == ("max_output_tokens", [f"{cut}shippe"])
        gate.set()


@pytest.mark.parametrize("ends_first", [False, True])
async def test_a_cut_stream_resumes_on_any_worker_with_no_text_doubled(tmp_path, gate, record, ends_first):
    script = [Call("find_order", number=7), Say(LONG_TEXT, gate=gate)]
    async with chatting(tmp_path, script, 2, offered(), {"record": record.location}) as (provider, open_tab, _, other):
        tab = await open_tab()
        assert (await tab.do("await chat.resumeStream()")).messages == []
        await tab.begin("Order 7?", until="word1")
        await tab.do("await chat.stop()")
        reloaded = await open_tab(other)
        if ends_first:
            gate.set()
            await other.once(f"/runs/{tab.ending['run_id']}", lambda run: run["state"] == "finished")
        for each in (tab, reloaded):
            await each.do("globalThis.resumed = [...(globalThis.resumed ?? []), chat.resumeStream()]")
        gate.set()
        for each in (tab, reloaded):
            assert (await each.do("await Promise.all(resumed)")).shown == [["Order 7?"], [FOUND, LONG_TEXT]]
        assert len(provider.requests) == 2


async def test_events_that_are_no_longer_kept_come_from_the_transcript(tmp_path, gate):
    script = [Say(LONG_TEXT, calls=[Call("find_order", number=7)]), Say(SHIPPED, gate=gate)]
    async with chatting(tmp_path, script, 2, offered(), limits=Limits(event_bytes=1)) as (_, open_tab, first, other):
        path = "/sessions/{}/messages"
        tab = await open_tab()
        await tab.do("chat.sendMessage({text: 'Order 7?'}); await shows('word59')")
        await first.once(path.format(tab.ending["session_id"]), lambda found: len(found["messages"]) == 3)
        late = await open_tab(other, loads=False)
        await late.do("chat.resumeStream(); await shows('word59')")
        gate.set()
        for each in (tab, late):
            assert (await each.do("await idle()")).shown[-1] == [LONG_TEXT, FOUND, SHIPPED]


async def test_stop_cancels_the_run_from_any_worker_and_the_answer_can_go_on(tmp_path, gate):
    async with chatting(tmp_path, Say(LONG_TEXT, gate=gate), 2, offered("1")) as (provider, open_tab, _, other):
        tab = await open_tab()
        await tab.begin("Hello.", until="word1")
        assert (await other.send("POST", "/chat/chat/cancel")).status_code == 204
        await tab.do("await idle()")
        assert (tab.status, tab.ending["outcome"], tab.ending["cost"]["cost_usd"]) == ("ready", "cancelled", None)
        assert LONG_TEXT.startswith(tab.shown[-1][0]) and tab.shown[-1] != [LONG_TEXT]
        assert (await open_tab()).shown == tab.shown
        gate.set()
        assert (await tab.do("await chat.sendMessage()")).shown == [["Hello."], [LONG_TEXT]]
        assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("step", "max_usd", "outcome", "words"),
    [
        ("Hi.", "0.0001", "budget_exhausted", "was left. To go on, start a new chat."),
        (Cut("Your order"), "1", "cost_unknown", "ceiling is closed. To go on, start a new chat."),
        (Reject(400, "See /etc/secret."), "1", "failed", "The operator's log has the details."),
        (Reject(500, "See /etc/secret."), None, "failed", "To go on, try again."),
    ],
)
async def test_a_run_that_stops_tells_the_page_why(tmp_path, step, max_usd, outcome, words):
    agents = offered(max_usd, retry=Retry(attempts=1))
    async with chatting(tmp_path, step, agents=agents) as (_, open_tab, client):
        tab = await (await open_tab()).say("Hello.")
        assert (tab.status, tab.ending["outcome"], tab.ending["message"]) == ("error", outcome, tab.error)
        assert tab.error.endswith(words) and "secret" not in str(tab.messages)
        chat = await client.get("/chat/chat")
        assert chat["messages"][-1]["metadata"]["message"] == tab.error
        if outcome == "cost_unknown":
            assert chat["cost"]["cost_usd"] is tab.ending["cost"]["cost_usd"] is None


async def test_hooks_have_the_last_word_on_prompts_and_answers(tmp_path):
    class Guard:
        def before_prompt(self, ctx, prompt):
            if "forbidden" in prompt.text:
                raise Veto("No.")
            return prompt.with_parts([f"{prompt.text}!"])

        def before_answer(self, ctx, answer):
            if "4111" in answer.text:
                raise Veto("No.")

    script = ["Card 4111.", "Hi.", "Fine."]
    async with chatting(tmp_path, script, agents=offered(hooks=[Guard()])) as (provider, open_tab, _):
        tab = await (await open_tab()).say("Hello")
        assert (tab.shown, tab.ending["reason"]) == ([["Hello"], []], "vetoed")
        assert (await open_tab()).shown == [["Hello!"], []]
        await tab.do("await chat.regenerate()")
        await tab.say("Something forbidden")
        assert tab.ending["reason"] == "vetoed"
        reloaded = await (await open_tab()).do("await chat.resumeStream()")
        assert (reloaded.shown, reloaded.error) == ([["Hello!"], ["Hi."]], None)
        await tab.say("Sorry")
        assert (await open_tab()).shown == [["Hello!"], ["Hi."], ["Sorry!"], ["Fine."]]
        assert [request.prompt for request in provider.requests] == ["Hello!", "Hello!", "Sorry!"]


async def test_cited_pages_are_sources(tmp_path):
    script = Say("High at noon.", searches={"tides": [Page("https://example.com/tides", "Tides")]})
    async with chatting(tmp_path, script, agents=offered(tools=[WebSearch(max_uses=1)])) as (_, open_tab, _):
        tab = await (await open_tab()).say("Tides?")
        assert tab.shown[-1] == ["High at noon.", ("source-url", "https://example.com/tides")]
        assert (await open_tab()).shown == tab.shown


async def test_resuming_while_a_tool_outlasts_every_event_shows_its_call_and_waits_idly(tmp_path, monkeypatch):
    begun, may_end, reads = anyio.Event(), anyio.Event(), []

    @tool
    async def count_stock() -> str:
        """Count."""
        begun.set()
        await may_end.wait()
        return "Nine."

    script = [Say("Counting.", calls=[Call("count_stock")]), "We have nine."]
    async with chatting(tmp_path, script, agents=offered(tools=[count_stock])) as (_, open_tab, client):
        tab = await (await open_tab()).begin("Stock?", until="Counting.")
        await begun.wait()
        record, run = client.service.orchestrator.engine.record, tab.ending["run_id"]
        saved = "SELECT body FROM run_events"
        while not await record.read(lambda sql: b"tool_called" in b"".join(body for (body,) in sql.query(saved))):
            pass
        await record.transact(lambda sql: run_rows.expire(sql, 2**62))
        progress = run_rows.progress
        monkeypatch.setattr(run_rows, "progress", lambda *given, **named: reads.append(1) or progress(*given, **named))
        late = await open_tab(loads=False)
        await late.do("chat.resumeStream(); await shows('Counting.')")
        for _ in range(20):
            await client.get(f"/runs/{run}")
        await late.do("")
        assert late.shown == [["Counting.", ("count_stock", {}, "input-available", None)]] and len(reads) < 10
        may_end.set()
        await late.do("await idle()")
        assert late.shown == [["Counting.", ("count_stock", {}, "output-available", "Nine."), "We have nine."]]
