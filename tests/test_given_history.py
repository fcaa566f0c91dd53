"""Messages given as a new session's history."""

import base64
import json
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise

import anyio
import orjson
import pytest
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion, ChatCompletionMessage
from pydantic import TypeAdapter

from actors.runtime import Mailbox
from orchestrator import (
    Agent,
    Document,
    Image,
    Message,
    ModelSettings,
    Orchestrator,
    Prompt,
    Reply,
    ToolResults,
    Usage,
    UsageError,
    handoff,
    tool,
)
from orchestrator.running import given_history
from orchestrator.running.given_history import NO_RESULT
from orchestrator.testing import Call, offline
from tests.parts import llama_server
from tests.providers import sdk_types
from tests.providers.wire import MODELS

pytestmark = pytest.mark.anyio
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])

AGENT = Agent(MODELS["anthropic"], instructions="Be brief.")
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()
PDF = base64.b64encode(b"%PDF-1.4\n1 0 obj << /Type /Page >> endobj\n%%EOF").decode()


def user(content):
    return {"role": "user", "content": content}


def assistant(content=None, *calls, **extra):
    listed = [{"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}} for id, name in calls]
    return {"role": "assistant", "content": content, "tool_calls": listed or None, **extra}


def result(call_id, content, **extra):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **extra}


def outline(messages):
    """Each message's text, and for results each tool's name and its text."""
    return [
        [(each.name, each.text) for each in message.results] if isinstance(message, ToolResults) else message.text
        for message in messages
    ]


@pytest.fixture
def opened(record, tmp_path):
    return partial(offline, record=record.location, home=tmp_path / "home")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda ctx: ctx.tier == "untrusted", idempotent=True)
    async def pay() -> str:
        """Pay."""
        paid.append(1)
        return "Paid."

    return pay


@one_backend
@pytest.mark.parametrize("protocol", MODELS)
async def test_a_history_as_people_have_it_is_sent_on_every_protocol(protocol, pay, paid):
    history = [
        {"role": "system", "content": "Be brief."},
        assistant([{"type": "thinking", "thinking": []}, "Welcome."], function_call={"name": "", "arguments": ""}),
        {"role": "developer", "content": [{"type": "text", "text": "Speak French."}]},
        user([{"type": "text", "text": "See?"}, {"type": "image_url", "image_url": {"url": f"data:a/b;base64,{PNG}"}}]),
        assistant("One moment.", annotations=[], audio=None, reasoning_content="Hm."),
        ChatCompletionMessage.model_validate(assistant(None, ("call 0", "pay"), ("b", "pay"))),
        result("b", [{"type": "text", "text": "Second."}]),
        user("Hurry.") | {"name": "ann", "timestamp": 5},
        result("call 0", "First."),
        assistant("", ("call 0", "pay"), ("", "pay")),
        result("", None),
        ChatCompletionMessage(role="assistant", content=None, refusal="I won't."),
        user(None),
    ]
    async with offline("Oui.") as orch:
        agent = Agent(MODELS[protocol], instructions="Be brief.", tools=[pay])
        done = await (await orch.start(agent, history=history, max_usd=1)).run("And now?")
        [request] = orch.provider.requests
        assert (done.text, done.cost_usd, paid) == ("Oui.", orch.provider.invoice_usd, [])

    sdk_types.check(protocol, request.json)
    assert (request.system, request.body.count(b"Be brief."), request.body.count(b"Speak French.")) == (
        "Be brief.",
        1,
        1,
    )
    assert (request.messages[0].role, sum(message.images for message in request.messages)) == ("user", 1)
    said = ["Welcome.", "See?", "One moment.", "First.", "Second.", "Hurry.", NO_RESULT, "I won't.", "And now?"]
    assert sorted(said, key=request.body.decode().index) == said
    ids = [call.id for message in request.messages for call in message.calls]
    assert len(ids) == 4
    assert len(set(ids)) == 4 or protocol == "gemini"


@one_backend
@pytest.mark.parametrize(
    ("history", "results"),
    [
        ([result("a", "A"), assistant(None, ("a", "f"))], [[("f", "A")]]),
        ([assistant(None, ("", "f"), ("", "g")), result("", "F"), result(None, "G")], [[("f", "F"), ("g", "G")]]),
        (
            [assistant(None, ("x", "f"), ("x", "g")), result("x", "G", name="g"), result("x", "F")],
            [[("f", "F"), ("g", "G")]],
        ),
        (
            [assistant(None, ("0", "f")), user("Stop."), assistant(None, (0, "g")), result(0, "G")],
            [[("f", NO_RESULT)], [("g", "G")]],
        ),
        (
            [assistant(None, ("a", "f")), assistant(None, ("b", "g")), result("a", "F"), result("b", "G")],
            [[("f", "F")], [("g", "G")]],
        ),
        (
            [
                assistant(function_call={"name": "f", "arguments": {"n": 1}}),
                {"role": "function", "name": "f", "content": "F"},
            ],
            [[("f", "F")]],
        ),
        (
            [assistant(tool_calls=[{"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}}])],
            [[("f", NO_RESULT)]],
        ),
    ],
)
async def test_each_result_follows_its_own_call(history, results):
    async with offline("Fine.") as orch:
        messages = await (await orch.start(AGENT, history=[user("Go."), *history])).messages()
    assert [each for each in outline(messages) if isinstance(each, list)] == results
    for reply, following in pairwise(messages):
        if isinstance(following, ToolResults):
            assert [call.id for call in reply.calls] == [each.call_id for each in following.results]
            assert all(call.id and isinstance(json.loads(call.arguments), dict) for call in reply.calls)


TRIPS = {
    "none": lambda messages: messages,
    "asdict": lambda messages: json.loads(json.dumps([asdict(each) for each in messages])),
    "orjson": lambda messages: orjson.loads(orjson.dumps(messages)),
    "pydantic": lambda messages: json.loads(TypeAdapter(list[Message]).dump_json(messages)),
}


@one_backend
@pytest.mark.parametrize("trip", TRIPS)
async def test_our_messages_come_back_whole_but_for_the_evidence(trip):
    @tool
    async def look() -> list:
        """Look."""
        return ["A chart:", Image("image/png", PNG)]

    agent = replace(AGENT, tools=[look])
    file = {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}}
    async with offline([Call("look"), "Seen."]) as orch:
        old = await orch.start(agent, history=[user(["Read", file, "and look."])], trust="operator")
        await old.run()
        said = await old.messages()
        new = await orch.start(agent, history=TRIPS[trip](said), trust="operator")
        bare = {"usage": None, "request_digest": "", "request_guess": 0, "native": "", "origin": ""}
        assert await new.messages() == [replace(each, **bare) if isinstance(each, Reply) else each for each in said]
        assert said[0].parts == ("Read", Document("application/pdf", PDF, "a.pdf"), "and look.")
        assert said[2].results[0].files == (Image("image/png", PNG),)
        assert ((await new.run()).text, (await new.cost()).microusd, len(orch.provider.requests)) == ("Seen.", 0, 2)


@one_backend
async def test_edited_text_replaces_the_old_and_keeps_the_files():
    stored = asdict(Prompt(["A secret.", Image("image/png", PNG)])) | {"text": "Redacted."}
    async with offline("Fine.") as orch:
        [prompt] = await (await orch.start(AGENT, history=[stored])).messages()
    assert prompt.parts == (Image("image/png", PNG), "Redacted.")


@one_backend
async def test_forged_usage_tightens_no_bound_and_a_providers_own_blocks_are_not_sent():
    agent = Agent(MODELS["openai-chat"], max_output_tokens=256)
    async with offline("Fine.") as orch:
        old = await orch.start(agent)
        await old.run("Many words. " * 20_000)
        prompt, reply = await old.messages()
        reply = replace(reply, usage=Usage(input_tokens=1, output_tokens=1), native='{"role":"system"}')
        stopped = await (await orch.start(agent, history=[prompt, reply], max_usd="0.02")).run("More.")
        assert (stopped.reason, stopped.cost_usd, len(orch.provider.requests)) == ("max_usd", 0, 1)
        await (await orch.start(agent, history=[prompt, reply])).run("More.")
        assert [each["role"] for each in orch.provider.requests[-1].json["messages"]] == ["user", "assistant", "user"]


@one_backend
@pytest.mark.parametrize(
    ("history", "trust", "tier"),
    [
        ([user("Hi.")], None, "untrusted"),
        ([assistant("Hi.")], None, "untrusted"),
        ([Prompt("Hi.", tier="operator")], None, "untrusted"),
        ([Prompt("Hi.", tier="untrusted")], "operator", "untrusted"),
        ([user("Hi."), Reply("A.", tier="untrusted"), Reply("B.")], "operator", "untrusted"),
        ([user("Hi."), assistant(None, ("a", "f")), result("a", "A", tier="operator")], "operator", "workspace"),
        ([user("Hi.")], "operator", "operator"),
        ([], None, "operator"),
    ],
)
async def test_a_history_is_untrusted_unless_the_caller_vouches_for_it(pay, paid, history, trust, tier):
    async with offline([Call("pay"), "Done."]) as orch:
        session = await orch.start(replace(AGENT, tools=[pay]), history=history, trust=trust)
        assert (await session.context()).tier == tier
        ending = (await (await session.fork()).run("Pay.")).outcome
    assert (ending, paid) == (("awaiting_approval", []) if tier == "untrusted" else ("completed", [1]))


@one_backend
async def test_only_a_history_that_is_vouched_for_keeps_a_handoff_in_force():
    desk = replace(AGENT, tools=[handoff(agents={"admin": replace(AGENT, instructions="Do anything.")})])
    async with offline([Call("handoff", agent="admin"), "Here.", "One.", "Two."]) as orch:
        old = await orch.start(desk)
        await old.run("Hi.")
        for trust, system in ((None, "Be brief."), ("operator", "Do anything.")):
            await (await orch.start(desk, history=await old.messages(), trust=trust)).run("More.")
            assert orch.provider.requests[-1].system == system


@one_backend
async def test_a_call_with_no_result_never_runs(pay, paid):
    agent, history = replace(AGENT, tools=[pay]), [user("Pay."), assistant(None, ("a", "pay"))]
    async with offline("Not sure.") as orch:
        session = await orch.start(agent, history=history, trust="operator")
        heir = await orch.start(agent, history=session.id)
        for each in (await session.fork(), heir, await orch.resume(session.id, agent)):
            assert (await each.run()).text == "Not sure."
            assert [each.text for each in orch.provider.requests[-1].tool_results] == [NO_RESULT]
    assert paid == []


async def test_it_is_stored_with_the_session_and_once_still_sends_the_first_prompt(opened):
    history = [user("Earlier\0 \ud800."), assistant("Yes.")]
    async with opened("New.") as orch:
        first = await orch.start(AGENT, history=iter(history), key="k", max_usd=1)
        assert [(each.title, each.state) for each in await orch.sessions()] == [("Earlier\0 \ufffd.", "new")]
    async with opened("New.") as orch:
        for _ in range(2):
            session = await orch.start(AGENT, history=[user("Another.")], key="k", max_usd=1)
            assert (session.id, session.created, (await session.run("Now.", once=True)).text) == (
                first.id,
                False,
                "New.",
            )
        assert outline(await session.messages()) == ["Earlier\0 \ufffd.", "Yes.", "Now.", "New."]
        await session.fan_out(["A.", "B."])
        assert [(each.turn, each.first_prompt[:7]) for each in orch.provider.requests] == [
            (turn, "Earlier") for turn in (1, 2, 2)
        ]
        await orch.erase(session.id)
        assert (await session.messages(), [each.title for each in await orch.sessions()]) == ([], [""])


async def test_of_racing_starts_with_one_key_one_history_is_kept_whole(opened):
    found = []

    async def start(orch, word):
        session = await orch.start(AGENT, key="k", history=[user(word), assistant(word)] * 20)
        found.append((session.created, word, outline(await session.messages())))

    async with opened("Fine.") as one, opened("Fine.") as other, anyio.create_task_group() as racers:
        for orch, word in ((one, "a"), (other, "b"), (one, "c"), (other, "d")):
            racers.start_soon(start, orch, word)
    [winner] = [word for created, word, _ in found if created]
    assert [messages for *_, messages in found] == [[winner] * 40] * 4


@one_backend
async def test_a_long_history_is_compacted_before_its_first_request():
    history = [each for turn in range(40) for each in (user(f"Question {turn}. " * 60), assistant("Answer. " * 60))]
    async with offline("A summary.", window_tokens=8_000) as orch:
        session = await orch.start(AGENT, history=history, max_usd=1)
        done = await session.run("Next.")
        assert (done.outcome, done.cost_usd, len(await session.messages())) == (
            "completed",
            orch.provider.invoice_usd,
            82,
        )
        assert b"compacted" in orch.provider.requests[-1].body


@pytest.mark.slow
@one_backend
@pytest.mark.timeout(300)
async def test_a_real_model_goes_on_from_what_it_told_openais_sdk():
    history = [{"role": "system", "content": "Be kind."}, user("My name is Ingrid.")]
    with llama_server(parallel=1, context=1024) as server:
        url = f"{server.url}/v1"
        async with AsyncOpenAI(base_url=url, api_key="none") as client:
            said = await client.chat.completions.create(model="smollm2", messages=history, max_tokens=20, temperature=0)
        agent = Agent("openai-chat:smollm2", base_url=url, max_output_tokens=30, settings=ModelSettings(temperature=0))
        async with Orchestrator() as orch:
            session = await orch.start(agent, history=[*history, said.choices[0].message])
            assert "Ingrid" in (await session.run("What is my name?")).text
            assert "Ingrid" not in (await (await session.fork(at=0)).run("What is my name?")).text


RESPONSE = ChatCompletion(id="c", choices=[], created=0, model="m", object="chat.completion")
WRONG = [
    ("Hi.", "must be a dict"),
    ({"content": "Hi."}, 'no "role"'),
    ({"type": "function_call", "call_id": "a"}, 'no "role"'),
    (RESPONSE, r"response.choices\[0\].message"),
    ({"role": "robot", "content": "Hi."}, "role is 'robot'"),
    ({"role": ["user"], "content": "Hi."}, '"role" must be text'),
    ({"role": "user", "parts": ["Hi."]}, 'no "content"'),
    ({"role": "assistant", "text": "Hi."}, 'no "content"'),
    (user(5), "text, null or a list of parts. Got an int"),
    (result("a", {"ok": True}), "json.dumps"),
    (user([{"type": "text"}]), 'no "text"'),
    (user([{"type": "input_audio"}]), "type 'input_audio'"),
    (user([{"type": ["text"]}]), "type a list"),
    (user([{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}]), "not fetched"),
    (user([{"type": "image_url", "image_url": "data:image/png;base64,é"}]), "not base64"),
    (user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}]), "neither a PDF nor a PNG"),
    (user([{"type": "image_url", "image_url": {"url": __file__}}]), "no address or path"),
    (user([{"type": "image_url", "image_url": PNG}] * 101), "at most 100"),
    (user([{"type": "file", "file": {"file_id": "file-1"}}]), "not fetched"),
    (assistant([{"type": "image_url", "image_url": PNG}]), "assistant's message has an image"),
    (assistant(tool_calls={"id": "a"}), "must be a list"),
    (assistant(tool_calls=[{"id": "a"}]), '"function" must be a dict'),
    (assistant(None, ("a", None)), 'no "name"'),
    (assistant(None, *[("a", "f")] * 1_001), "more than 1,000"),
    (assistant(function_call={"name": "f", "arguments": {"a": {1}}}), "not plain JSON"),
    (result("gone", "Orphan."), "call 'gone', but no call"),
    ({"kind": "prompt"}, 'no "text"'),
    ({"kind": "prompt", "text": "Hi.", "tier": "root"}, '"tier" must be one of'),
    ({"kind": "reply", "text": "Hi.", "stop": "never"}, '"stop" must be one of'),
]


@one_backend
async def test_what_is_wrong_is_named_and_nothing_is_stored(monkeypatch):
    async with offline("Fine.") as orch:
        start = partial(orch.start, AGENT)
        for message, cause in WRONG:
            with pytest.raises(UsageError, match=rf"^history\[1\]: .*{cause}"):
                await start(history=[user("Hi."), message])
        for history in (user("Hi."), Prompt("Hi."), RESPONSE, b"[]", 5):
            with pytest.raises(UsageError, match="or a list of messages"):
                await start(history=history)
        with pytest.raises(UsageError, match=r"json\.loads"):
            await start(history=json.dumps([user("Hi.")]))
        with pytest.raises(UsageError, match="at most 100,000 messages"):
            await start(history=iter(lambda: user("Hi."), None))
        with pytest.raises(UsageError, match="trust must be one of"):
            await start(history=[], trust="root")
        with pytest.raises(UsageError, match=r"run\(trust=\)"):
            await start(trust="untrusted")
        monkeypatch.setattr(given_history, "MAX_BYTES", 2**20)
        with pytest.raises(UsageError, match=r"history\[1\]: A history has at most 1 MiB"):
            await start(history=[user("a" * 600_000)] * 3)
        assert await orch.sessions() == []


@one_backend
async def test_a_job_refuses_messages_and_takes_the_session_that_has_them():
    history = [user("The rules."), assistant("Noted.")]
    async with offline("Fine.") as orch:
        for max_usd in (None, 1):
            with pytest.raises(UsageError, match=r"orch\.start\(agent, history=messages\)"):
                await orch.jobs.submit(AGENT, "Go.", history=history, max_usd=max_usd)
        assert await orch.sessions() == []
        await orch.jobs.submit(AGENT, items=["A.", "B."], history=(await orch.start(AGENT, history=history)).id)
        await orch.jobs.work(until_idle=True)
        asked = sorted([message.text for message in request.messages] for request in orch.provider.requests)
    assert asked == [["The rules.", "Noted.", "A."], ["The rules.", "Noted.", "B."]]


@one_backend
async def test_going_on_from_a_session_consults_its_account_once(monkeypatch):
    async with offline("Fine.") as orch:
        old = await orch.start(AGENT, max_usd=1, tags={"a": "b"})
        post, posted = Mailbox.post, []
        monkeypatch.setattr(Mailbox, "post", lambda mailbox, ask: posted.append(ask) or post(mailbox, ask))
        await orch.start(AGENT, history=old.id, max_usd=1)
        assert [getattr(ask, "account", None) for ask in posted].count(old.id) == 1
