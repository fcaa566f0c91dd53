"""Each call that the model made runs once, however a server repeats or mangles it."""

import json

import pytest

from actors.dispatch.endings import Metered
from orchestrator import Agent, Retry, tool
from orchestrator.testing import Call, Quirks, Say, offline
from tests.providers import wire
from tests.providers.wire import DONE, MODELS, chat_chunk, chat_usage, decode, gemini_chunk, responses_end, sse

FIVE, SIX = '{"usd": 5}', '{"usd": 6}'
AT_ONCE = Retry(first_delay_seconds=0.001)


def part(arguments=None, name=None, id=None, index=0):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def streamed(arguments=FIVE, id="a", index=0):
    return [part("", "pay", id, index), part(arguments[:7], index=index), part(arguments[7:], index=index)]


def calls_in(protocol, *events):
    return [(call.name, json.loads(call.arguments)) for call in decode(protocol, sse(*events))[0].reply.calls]


def chat_events(fragments):
    return [*(chat_chunk(tool_calls=[fragment]) for fragment in fragments), chat_chunk("tool_calls"), chat_usage()]


def payments(*amounts):
    return [("pay", {"usd": usd}) for usd in amounts]


def paying_agent(model, paid):
    @tool
    def pay(usd: int) -> str:
        """Pay."""
        paid.append(usd)
        return "Paid."

    return Agent(model, tools=[pay], retry=AT_ONCE)


ONE_CALL = {
    "whole again": [*streamed(), part(FIVE, "pay", "a")],
    "whole twice": [part(FIVE, "pay", "a")] * 3,
    "whole again, revised": [*streamed(SIX), part(FIVE, "pay", "a")],
    "whole twice, revised": [part(SIX, "pay", "a"), part(FIVE, "pay", "a")],
    "whole again, under another index": [*streamed(), part(FIVE, "pay", "a", 1)],
    "whole again, under no index": [*streamed(SIX), part(FIVE, "pay", "a", None)],
    "whole again, under another id": [*streamed(), part(FIVE, "pay", "b")],
    "whole again, with no id": [*streamed(), part(FIVE, "pay")],
    "whole again, never with an id": [*streamed(id=None), part(FIVE, "pay")],
    "whole again, with no name": [*streamed(), part('{"usd":5}')],
    "whole again, revised, with only its id": [*streamed(SIX), part(FIVE, id="a")],
    "whole again, as an object": [*streamed(), part({"usd": 5}, "pay", "a")],
    "whole again, encoded twice": [*streamed(), part(json.dumps(FIVE), "pay", "a")],
    "streamed twice": streamed() * 2,
    "begun, then whole": [part("{", "pay", "a"), part(FIVE)],
    "half, then whole": [*streamed()[:2], part(FIVE, "pay", "a")],
    "named again, with no arguments": [*streamed(), part("", "pay", "a", 1)],
    "all so far in each piece": [part(FIVE[:length], "pay", "a") for length in (2, 7, 9, 10)],
    "a stand-in first": [part("{}", "pay", "a"), *streamed()[1:]],
    "a stand-in last": [*streamed(), part("{}")],
    "encoded twice": [part(json.dumps(FIVE), "pay", "a")],
    "a new id on each piece": [part(piece, "pay", f"id{piece}") for piece in ("", '{"usd"', ": 5}")],
    "a new index on each piece": [part("", "pay", "a"), part('{"usd"', index=1), part(": 5}", index=2)],
    "the name in pieces": [part("", "pa", "a"), part("", "y"), part(FIVE)],
    "the name last": [part(FIVE, id="a"), part(name="pay")],
    "beside empty fragments": [None, *streamed(), part(index=1)],
}


@pytest.mark.parametrize("form", ONE_CALL)
def test_one_call_is_one_call_with_its_final_arguments(form):
    assert calls_in("openai-chat", *chat_events(ONE_CALL[form])) == payments(5)


@pytest.mark.parametrize(
    ("fragments", "amounts"),
    [
        ([*streamed(), *streamed(id="b", index=1)], (5, 5)),
        ([*streamed(), *streamed(id="b")], (5, 5)),
        ([*streamed(id=None), *streamed(id=None, index=1)], (5, 5)),
        ([part(FIVE, "pay", "a"), part(FIVE, "pay", "b")], (5, 5)),
        ([part(FIVE, "pay", "", None)] * 2, (5, 5)),
        ([*streamed(), *streamed(SIX, index=1)], (5, 6)),
        ([*streamed(id=None), *streamed(SIX, id=None)], (5, 6)),
        ([*streamed(), *streamed(SIX, "b", 1), part(FIVE, "pay", "a"), part(SIX, "pay", "b")], (5, 6)),
        ([part('{"usd"', "pay", "a"), part('{"usd"', "pay", "b"), part(":5}", id="a"), part(":6}", id="b")], (5, 6)),
    ],
)
def test_separate_calls_stay_separate_even_when_alike(fragments, amounts):
    assert calls_in("openai-chat", *chat_events(fragments)) == payments(*amounts)


def test_calls_side_by_side_in_one_event_are_two_even_under_one_id_and_index():
    event = chat_chunk("tool_calls", tool_calls=[part(FIVE, "pay", "a"), part(SIX, "pay", "a")])
    assert calls_in("openai-chat", event, chat_usage()) == payments(5, 6)


@pytest.mark.parametrize("pieces", [['{"to":', FIVE], [FIVE, SIX], ['{"usd": 5']])
def test_arguments_that_were_cut_or_fused_are_not_guessed_at(pieces):
    fragments = [part("", "pay", "a"), *(part(piece) for piece in pieces)]
    (call,) = decode("openai-chat", sse(*chat_events(fragments)))[0].reply.calls
    assert call.arguments == "".join(pieces)


@pytest.mark.parametrize("end", ["}", ""])
def test_an_inner_object_in_a_piece_of_its_own_is_not_taken_for_the_arguments(end):
    fragments = [part(piece, "pay", "a") for piece in ('{"to":', FIVE, end)]
    (call,) = decode("openai-chat", sse(*chat_events(fragments)))[0].reply.calls
    assert call.arguments == '{"to":' + FIVE + end


@pytest.mark.parametrize("fragments", [streamed(), []])
def test_a_last_event_that_sums_the_reply_up_adds_only_what_is_new(fragments):
    message = {"content": "Paying.", "tool_calls": [part(FIVE, "pay", "b")]}
    last = {"choices": [{"delta": {}, "message": message, "finish_reason": "tool_calls"}]}
    events = [chat_chunk(content="Paying."), *chat_events(fragments)[:-2], last, chat_usage()]
    assert calls_in("openai-chat", *events) == payments(5)
    assert decode("openai-chat", sse(*events))[1] == "Paying."


@pytest.mark.parametrize("fragments", [streamed(), []])
def test_a_call_in_the_older_field_counts_once(fragments):
    older = chat_chunk(function_call={"name": "pay", "arguments": FIVE})
    assert calls_in("openai-chat", older, *chat_events(fragments)) == payments(5)


def test_endless_repeats_of_a_long_call_are_given_up():
    fragments = [part(json.dumps({"text": "a" * 2**20}), "pay", "a"), *(part("", "pay", "a", n) for n in range(100))]
    assert "passed the limit" in decode("openai-chat", sse(*chat_events(fragments)))[0].failure.message


def block(index, call_id, *pieces, **arguments):
    deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
    return wire.anthropic_block(index, {"type": "tool_use", "id": call_id, "name": "pay", "input": arguments}, *deltas)


@pytest.mark.parametrize(
    ("blocks", "amounts"),
    [
        (block(0, "a", SIX) + block(1, "a", usd=5), (5,)),
        (block(0, "a") + block(1, "a", FIVE), (5,)),
        (block(0, "a", FIVE) + block(1, "a"), (5,)),
        (block(0, "a", "{}", FIVE, FIVE), (5,)),
        (block(0, "a", FIVE) + block(1, "b", FIVE), (5, 5)),
    ],
)
def test_anthropic_calls_count_once(blocks, amounts):
    assert calls_in("anthropic", wire.anthropic_start(), *blocks, *wire.anthropic_end("tool_use")) == payments(*amounts)


def item(call_id, arguments=FIVE):
    return {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": "pay", "arguments": arguments}


def told(stage, index, *fields):
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": item(*fields)}


WRITTEN = [
    told("added", 0, "a", ""),
    {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": FIVE},
]


@pytest.mark.parametrize(
    ("events", "output", "amounts"),
    [
        ([told("done", 0, "a"), told("done", 1, "a")], [], (5,)),
        ([told("done", 0, None)] * 2, [], (5,)),
        ([told("done", 0, None), told("done", 0, None, SIX)], [], (5, 6)),
        ([], [item("a"), item("a")], (5,)),
        ([told("done", 0, "a", SIX)], [item("a")], (5,)),
        ([*WRITTEN, told("done", 0, "b")], [item("c")], (5,)),
        (WRITTEN, [], (5,)),
        ([*WRITTEN, told("done", 0, "a", "")], [], (5,)),
        ([told("done", 0, "a")] * 2, [item("a"), item("b", SIX)], (5, 6)),
        ([told("done", 0, "a"), told("done", 1, "b")], [item("a"), item("b")], (5, 5)),
    ],
)
def test_responses_calls_count_once(events, output, amounts):
    assert calls_in("openai-responses", *events, responses_end(output=output)) == payments(*amounts)


@pytest.mark.parametrize(
    ("call", "beside", "amounts"), [({"id": "a"}, {}, (5,)), ({}, {"thoughtSignature": "c2ln"}, (5,)), ({}, {}, (5, 5))]
)
def test_gemini_calls_count_once_where_an_id_or_a_signature_shows_a_repeat(call, beside, amounts):
    sent = {"functionCall": {"name": "pay", "args": {"usd": 5}, **call}, **beside}
    assert calls_in("gemini", gemini_chunk(sent), gemini_chunk(sent, finish="STOP")) == payments(*amounts)


@pytest.mark.anyio
@pytest.mark.parametrize("model", MODELS.values())
async def test_a_tool_runs_once_for_each_call_that_the_server_repeats(model):
    paid, calls = [], [Call("pay", usd=5), Call("pay", usd=5), Call("pay", usd=6)]
    async with offline([Say(calls=calls, reasoning="Hm."), "Paid."], quirks=Quirks(repeats_calls=True)) as orch:
        result = await (await orch.start(paying_agent(model, paid))).run("Pay.")
    assert (result.text, sorted(paid), len(orch.provider.requests[-1].tool_results)) == ("Paid.", [5, 5, 6], 3)


@pytest.mark.anyio
@pytest.mark.parametrize("model", MODELS.values())
async def test_a_dropped_call_is_paid_for_and_asked_again(model):
    paid, script = [], [Say("I will pay.", drop_calls=True), Call("pay", usd=5), "Paid."]
    async with offline(script) as orch:
        result = await (await orch.start(paying_agent(model, paid), max_usd="1")).run("Pay.")
    assert (result.text, paid, result.cost_usd) == ("Paid.", [5], orch.provider.invoice_usd)


@pytest.mark.parametrize("reasons", [("function_call", None), ("stop", "MALFORMED_FUNCTION_CALL")])
def test_other_words_for_a_dropped_call_are_failures_too(reasons):
    choice = dict(zip(("finish_reason", "native_finish_reason"), reasons, strict=True))
    ending, _ = decode("openai-chat", sse({"choices": [choice]}, chat_usage()), DONE)
    assert (type(ending), ending.reply.stop, ending.failure.transient) == (Metered, "error", True)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "markup",
    [
        '<tool_call>\n{"name": "pay", "arguments": {"usd": 5}}\n</tool_call>',
        "I will pay.\n<function=pay>\n<parameter=usd>\n5\n</parameter>\n</function>\n</tool_call>\n",
        '[TOOL_CALLS]pay{"usd": 5}',
    ],
)
async def test_a_call_left_in_the_text_is_never_the_answer_of_an_agent_with_tools(markup):
    paid = []
    async with offline(markup) as orch:
        result = await (await orch.start(paying_agent("ollama:m", paid))).run("Pay.")
        toolless = await (await orch.start(Agent("ollama:m"))).run("Show me a call.")
    assert (result.outcome, paid, toolless.text) == ("failed", [], markup)
    assert "tool-call parser" in result.message


@pytest.mark.anyio
@pytest.mark.parametrize(
    "answer",
    ["A call ends with </tool_call>", "Qwen writes <tool_call>...</tool_call>", "```\n<tool_call>{}</tool_call>\n```"],
)
async def test_an_answer_about_call_markup_is_an_answer(answer):
    async with offline(answer) as orch:
        assert (await (await orch.start(paying_agent("ollama:m", []))).run("Explain.")).text == answer
