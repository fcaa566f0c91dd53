"""Replies in which the provider itself searched or fetched."""

import pytest

from orchestrator import Agent, ModelSettings
from orchestrator.testing import Say, SimulatedProvider, offline
from tests.providers.simulated import ending_from
from tests.providers.wire import (
    MODELS,
    anthropic_block,
    anthropic_end,
    anthropic_start,
    chat_chunk,
    decode,
    gemini_chunk,
    responses_end,
    sse,
    stream,
)

SEARCH = anthropic_block(1, {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
CITED = [{"type": "url_citation", "url": "https://example.com"}]


def text_block(index, text, **fields):
    return anthropic_block(index, {"type": "text", "text": "", **fields}, {"type": "text_delta", "text": text})


def message(*texts, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text, **fields} for text in texts]}


@pytest.mark.anyio
@pytest.mark.parametrize("model", MODELS.values())
async def test_a_search_parts_the_text_around_it_and_lowers_the_sessions_tier(model):
    async with offline(["Hello.", Say("It rains.", before_search="Let me look."), "Yes."]) as orch:
        session = await orch.start(Agent(model))
        results = [await session.run(prompt) for prompt in ("Hi.", "And the weather?", "Sure?")]
    assert [result.tier for result in results] == ["operator", "untrusted", "untrusted"]
    assert results[1].text == "Let me look.\n\nIt rains."


@pytest.mark.parametrize(("before", "after"), [("a", "b"), ("a\n", "b"), ("a\n", "\nb"), ("a", "\n\nb")])
def test_one_blank_line_lies_at_a_search_and_none_between_citations(before, after):
    blocks = text_block(0, before) + SEARCH + text_block(2, after) + text_block(3, "c", citations=CITED)
    ending, shown = decode("anthropic", *map(sse, [anthropic_start(), *blocks, *text_block(4, "d"), *anthropic_end()]))
    assert ending.reply.text == shown == "a\n\nbcd"


def test_a_reply_that_pauses_at_a_search_is_kept_apart_from_the_next():
    ending, shown = decode(
        "anthropic", sse(anthropic_start(), *text_block(0, "a"), *SEARCH, *anthropic_end("pause_turn"))
    )
    assert ending.reply.text == shown == "a\n\n"


def test_messages_that_were_not_streamed_are_kept_apart_too():
    output = [message("a"), {"type": "web_search_call"}, message("b", "c")]
    assert decode("openai-responses", sse(responses_end(output=output)))[0].reply.text == "a\n\nbc"


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        ("anthropic", anthropic_block(1, {"type": "mcp_tool_use", "name": "f"})[0]),
        ("anthropic", anthropic_block(1, {"type": "web_fetch_tool_result"})[0]),
        ("anthropic", text_block(1, "", citations=CITED)[0]),
        ("openai-responses", {"type": "response.output_item.done", "item": {"type": "mcp_list_tools"}}),
        ("openai-responses", {"type": "response.output_item.done", "item": {"type": "file_search_call"}}),
        ("openai-responses", {"type": "response.output_item.done", "item": message("Hi", annotations=CITED)}),
        ("openai-chat", chat_chunk(annotations=CITED)),
        ("openai-chat", {**chat_chunk("stop"), "citations": ["https://example.com"]}),
        ("gemini", {"candidates": [{"urlContextMetadata": {"urlMetadata": [{}]}}]}),
        ("gemini", gemini_chunk({"toolResponse": {"toolType": "URL_CONTEXT"}})),
    ],
)
def test_any_trace_of_outside_text_makes_a_reply_untrusted(protocol, event):
    start, end = stream(protocol, "Hi")
    tiers = [decode(protocol, start, middle, end)[0].reply.tier for middle in (b"", sse(event))]
    assert tiers == ["operator", "untrusted"]


def test_empty_annotations_are_no_trace():
    start, end = stream("openai-chat", "Hi")
    assert (
        decode("openai-chat", start, sse({**chat_chunk("stop", annotations=[]), "citations": []}), end)[0].reply.tier
        == "operator"
    )


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("model", "tools", "tier"),
    [
        ("openrouter:a/b:online", [], "untrusted"),
        ("openrouter:perplexity/sonar-pro", [], "untrusted"),
        ("openrouter:@preset/mine", [], "untrusted"),
        ("openai-chat:gpt-5-search-api", [], "untrusted"),
        ("groq:groq/compound", [], "untrusted"),
        ("openrouter:a/b", [{"type": "openrouter:web_search"}], "untrusted"),
        ("openai:m", [{"type": "mcp", "server_label": "docs"}], "untrusted"),
        ("openai:m", [{"type": "web_search"}], "operator"),
    ],
)
async def test_a_route_that_may_search_unseen_is_untrusted_without_a_trace(model, tools, tier):
    async with offline("Hi") as orch:
        result = await (await orch.start(Agent(model, settings=ModelSettings(provider_tools=tools)))).run("Hi")
    assert (result.text, result.tier) == ("Hi", tier)


@pytest.mark.anyio
async def test_a_router_that_picks_a_search_model_is_untrusted():
    with SimulatedProvider(Say("Hi", served_model="perplexity/sonar")) as simulated:
        assert (await ending_from(simulated, "openrouter:openrouter/auto")).reply.tier == "untrusted"
