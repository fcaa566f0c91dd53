"""Thinking that a server leaves in the text is neither the answer nor streamed."""

from dataclasses import dataclass

import pytest

from orchestrator import Agent, TextDelta, tool
from orchestrator.testing import Call, Quirks, Say, offline
from tests.providers.wire import DONE, MODELS, chat_chunk, chat_usage, decode, sse, stream

every_protocol = pytest.mark.parametrize("protocol", MODELS)
DRAFT = 'Perhaps:\n```json\n{"total": 1}\n```\nNo.'


@dataclass
class Sum:
    total: int


def splits(text):
    return [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]


async def run_watched(session, prompt="Add."):
    async with session.stream(prompt) as events:
        deltas = [event.text async for event in events if isinstance(event, TextDelta)]
        return await events.result(), deltas


@every_protocol
@pytest.mark.parametrize(
    "thinking",
    [
        f"<think>\n{DRAFT}\n</think>\n\n",
        "\n <think></think>",
        "<think>a</think>\n<think>b</think> ",
        "<thinking>é😀</thinking>",
        "<thought>a</think></thought>\n",
        "[THINK]a[/THINK]",
        "◁think▷a◁/think▷",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
def test_thinking_before_the_answer_is_left_out_however_it_is_split(protocol, thinking):
    for pieces in splits(f"{thinking}<b>Two</b> </think>"):
        ending, shown = decode(protocol, *(stream(protocol, *pieces)[0].partition(b"\n\n")), stream(protocol)[1])
        assert ending.reply.text == shown == "<b>Two</b> </think>"


@pytest.mark.parametrize(
    "answer",
    [
        "Models write <think>a draft</think> first.",
        "<think> is the tag that it opens with.",
        "</think> is the tag that it closes with.",
        "It ends with </think>\nand then answers.",
        "It ends with `</think>`.",
        "Like this:\n```\ndraft\n</think>\n```",
        '{"raw": "draft.</think>answer"}',
        "text.split('</think>')",
        "Its reasoning ends with this tag:\n\n</think>\n\nThe rest is the answer.",
        "The closing tag is:\n</think>",
        "Split on the tag.\n\n    </think>\n\nKeep the rest.",
        "Like this.\n~~~\ndraft\n</think>\nanswer\n~~~",
        "re.sub(r'(?s).*?</think>\\s*', '', text)",
        "The log has 'Done.</think>Paris' in line 3.",
        "\n  <thinker>Kant</thinker>",
        "<",
        "[1]",
        " ",
    ],
)
def test_an_answer_that_only_mentions_or_resembles_a_tag_is_whole(answer):
    for pieces in splits(answer):
        ending, shown = decode("openai-chat", *(sse(chat_chunk(content=p)) for p in pieces), stream("openai-chat")[1])
        assert ending.reply.text == shown == answer


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_thinking_that_never_ends_is_no_answer(finish):
    ending, shown = decode("openai-chat", sse(chat_chunk(finish, content=f"<think>\n{DRAFT}"), chat_usage()), DONE)
    assert ending.reply.text == shown == ""


@every_protocol
@pytest.mark.parametrize("thinking", [f"{DRAFT}\n</think>\n\n", "So two.</think>", "```\n1\n```</think>", "</think>\n"])
def test_thinking_with_no_opening_tag_is_not_the_replys_text(protocol, thinking):
    assert decode(protocol, *stream(protocol, *thinking, "Two"))[0].reply.text == "Two"


@pytest.mark.parametrize("thinking", ["The user's word is 'two'.", "They said 'add!' and it's 2.", "So: two.\n"])
def test_quotes_and_colons_in_thinking_with_no_opening_tag_do_not_keep_it(thinking):
    assert decode("openai-chat", *stream("openai-chat", thinking, "</think>Two"))[0].reply.text == "Two"


def test_a_closing_tag_is_text_when_the_server_sends_thinking_apart():
    events = sse(chat_chunk(reasoning_content="Hm."), chat_chunk("stop", content="a\n</think>\nb"), chat_usage())
    assert decode("openai-chat", events)[0].reply.text == "a\n</think>\nb"


@pytest.mark.anyio
@pytest.mark.parametrize(("model", "form"), [("groq:m", "tags"), ("llamacpp:Qwen3.6-27B", "closing_tag")])
async def test_a_draft_in_the_thinking_is_not_the_output(model, form):
    step = Say('{"total": 2}', reasoning=DRAFT, chunks=40, chunk_seconds=1e-6)
    async with offline(step, quirks=Quirks(thinking_in_text=form)) as orch:
        result, deltas = await run_watched(await orch.start(Agent(model, output=Sum)))
    assert (result.output, result.text, "".join(deltas)) == (Sum(2), '{"total": 2}', '{"total": 2}')


@pytest.mark.anyio
async def test_a_template_that_opens_the_thinking_is_learnt_from_one_reply():
    script = [Say("Two.", reasoning=DRAFT), Say("Three.", reasoning=DRAFT), Say("Four.", reasoning=DRAFT * 200)]
    async with offline(script, quirks=Quirks(thinking_in_text="closing_tag")) as orch:
        session = await orch.start(Agent("ollama:mine", max_output_tokens=300))
        (first, _), (second, deltas), (cut, cut_deltas) = [await run_watched(session) for _ in script]
    assert (first.text, second.text, deltas) == ("Two.", "Three.", ["Three."])
    assert (cut.reason, cut.text, cut_deltas) == ("max_output_tokens", "", [])


@pytest.mark.anyio
@pytest.mark.parametrize("answer", ["Two.", "It ends with `</think>`."])
async def test_a_model_that_might_have_thought_and_did_not_keeps_its_answer(answer):
    async with offline(answer) as orch:
        result, deltas = await run_watched(await orch.start(Agent("llamacpp:Qwen3.6-27B")))
    assert result.text == "".join(deltas) == answer


@pytest.mark.anyio
async def test_thinking_goes_back_to_its_model_only_beside_a_call():
    @tool
    def look() -> str:
        """Look."""
        return "Two."

    script = [Say(calls=[Call("look")], reasoning="First."), Say("Two.", reasoning="Second."), "Yes."]
    async with offline(script, quirks=Quirks(thinking_in_text="tags")) as orch:
        session = await orch.start(Agent("groq:m", tools=[look]))
        await session.run("Add.")
        await session.run("Sure?")
    replies = [message.text for message in orch.provider.requests[-1].messages if message.role == "assistant"]
    assert replies == ["<think>\nFirst.\n</think>\n\n", "Two."]
