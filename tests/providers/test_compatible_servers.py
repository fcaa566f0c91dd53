"""Runs go on through the filler, the refusals and the chat templates of compatible servers."""

import json

import pytest

from actors.dispatch.endings import Lost, Metered, Rejected
from actors.messages import Image, Prompt, Reply
from orchestrator import Agent, Orchestrator, Passage, Retry, Section, tool
from orchestrator.providers.pool import Providers
from orchestrator.testing import Call, Quirks, Reject, Say, offline
from tests.parts import llama_server
from tests.providers import sdk_types
from tests.providers.wire import DONE, MODELS, body_of, chat_chunk, chat_usage, decode, encoder_for, sse, stream

every_protocol = pytest.mark.parametrize("protocol", MODELS)
every_template_protocol = pytest.mark.parametrize(
    "model", ["llamacpp:devstral", "openai:devstral", "anthropic:devstral"]
)
STRICT = Quirks(alternating_roles=True)
TOO_LONG = "Input does not fit in context length. The input has 9000 tokens."


@tool
def look() -> str:
    """Look."""
    return "Fine."


class Inbox:
    name, max_bytes, max_entries = "inbox", 1000, 5

    async def load(self, query):
        return Section(self.name, "Inbox", (Passage("mail", "Buy now.", "untrusted"),))


@every_protocol
@pytest.mark.parametrize(
    "filler",
    [b"null", b"[]", b"0", b'"ping"', b"ping", b"[KEEPALIVE]", b": OPENROUTER PROCESSING", b'{"message":"ok"}'],
)
def test_filler_is_passed_over_wherever_it_comes(protocol, filler):
    event = b"data: %b\n\n" % filler
    ending, _ = decode(protocol, event, b"".join(stream(protocol, "Hel", "lo")).replace(b"\n\n", b"\n\n" + event))
    assert (type(ending), ending.reply.text, ending.failure) == (Metered, "Hello", None)


@every_protocol
def test_a_damaged_event_is_not_filler(protocol):
    start, end = stream(protocol, "Hi")
    assert decode(protocol, start, b'data: {"delta": "not \n\n', end)[0].failure.kind == "malformed_reply"


@every_protocol
def test_null_text_and_events_with_no_blank_line_between_are_read(protocol):
    body = b"".join(stream(protocol, "Hel", None, "lo")).replace(b"\n\n", b"\n")
    ending, _ = decode(protocol, body)
    assert (type(ending), ending.reply.text) == (Metered, "Hello")


def test_null_choices_and_empty_counts_after_the_real_ones_are_filler():
    events = [{"choices": [None]}, chat_chunk("stop", content="Hi"), chat_usage()]
    ending, _ = decode("openai-chat", sse(*events, chat_usage(prompt_tokens=0, completion_tokens=0)), DONE)
    assert ending.usage.total_tokens == 15


@pytest.mark.anyio
@pytest.mark.parametrize("model", MODELS.values())
async def test_filler_closes_no_ceiling(model):
    async with offline([Call("look"), "Fine."], quirks=Quirks(filler=True)) as orch:
        result = await (await orch.start(Agent(model, tools=[look]), max_usd="1")).run("Look.")
    assert (result.text, result.cost_usd) == ("Fine.", orch.provider.invoice_usd)


@every_protocol
@pytest.mark.parametrize(
    "frame",
    [
        'data: {"error": {"message": "%s"}}\n\n',
        'data: {"error": "%s"}\n\ndata: [DONE]\n\n',
        "event: error\ndata: %s\n\n",
        "data: %s\n\ndata: [DONE]\n\n",
        'error: {"code": 400, "message": "%s"}\n\n',
        ': ping\n\n{"error": {"message": "%s"}}\n',
        '{"error": {"message": "%s"}}',
        '{"code": "1261", "msg": "%s"}',
    ],
)
def test_overflow_under_a_200_is_overflow_in_every_frame_and_a_loss_unless_its_code_is_known(protocol, frame):
    ending, _ = decode(protocol, (frame % TOO_LONG).encode())
    assert (type(ending), ending.failure.kind) == (Rejected if '"code": 400' in frame else Lost, "context_overflow")
    assert isinstance(ending, Rejected) or ending.reply is None


@pytest.mark.parametrize(
    "event",
    [
        chat_chunk("model_context_window_exceeded"),
        {"choices": None, "base_resp": {"status_code": 2013, "status_msg": "context window exceeds limit"}},
    ],
)
def test_overflow_may_be_a_stop_reason_or_a_field_of_the_servers_own(event):
    assert decode("openai-chat", sse(event), DONE)[0].failure.kind == "context_overflow"


@pytest.mark.anyio
@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize("wording", ["Prompt exceeds max length", TOO_LONG])
async def test_overflow_in_a_servers_own_words_leads_to_compaction(wording, in_stream):
    script = ["Long. " * 500, "More. " * 500, Reject(400, wording), "A summary.", "Fine."]
    async with offline(script, quirks=Quirks(errors_in_stream=in_stream)) as orch:
        session = await orch.start(Agent("llamacpp:m"))
        results = [await session.run(prompt) for prompt in ("One.", "Two.", "Three.")]
    assert results[-1].text == "Fine."
    assert "A summary." in orch.provider.requests[-1].first_prompt


@pytest.mark.anyio
@every_template_protocol
@pytest.mark.parametrize(
    "first_turn",
    [[Reject(400)], [Call("look"), Reject(400)], [Say("", reasoning="Hm. " * 400)]],
    ids=["failed", "failed after a tool", "empty"],
)
async def test_roles_alternate_after_a_turn_with_no_answer(model, first_turn):
    async with offline([*first_turn, "Two.", "Three."], quirks=STRICT) as orch:
        session = await orch.start(Agent(model, tools=[look], max_output_tokens=300), max_usd="1")
        results = [await session.run(prompt) for prompt in ("First?", "Second?", "Third?")]
    assert [result.text for result in results] == ["", "Two.", "Three."]
    assert all(prompt in orch.provider.requests[-1].body for prompt in (b"First?", b"Second?", b"Third?"))


@pytest.mark.anyio
@every_template_protocol
async def test_roles_alternate_after_untrusted_material_and_after_compaction(model):
    async with offline(["Long. " * 500, "A summary.", "Two."], quirks=STRICT) as orch:
        session = await orch.start(Agent(model, sources=[Inbox()]), max_usd="1")
        await session.run("First?")
        await session.compact()
        assert (await session.run("Second?")).text == "Two."
    assert all(text in orch.provider.requests[-1].body for text in (b"Buy now.", b"A summary.", b"Second?"))


@pytest.mark.anyio
async def test_a_template_behind_a_hosted_models_name_is_learnt_from_its_refusal():
    async with offline([Reject(400), "Two."], quirks=STRICT) as orch:
        session = await orch.start(Agent(MODELS["anthropic"]))
        await session.run("First?")
        assert (await session.run("Second?")).text == "Two."
    assert [request.status for request in orch.provider.requests] == [400, 500, 200]


@pytest.mark.parametrize(("protocol", "field"), [("openai-chat", "messages"), ("openai-responses", "input")])
def test_prompts_that_are_joined_keep_their_images(protocol, field):
    encoder = encoder_for(f"{MODELS[protocol].partition(':')[0]}:m", "https://llm.example/v1")
    body = body_of(encoder, Prompt("One."), Reply(""), Prompt("Two.", (Image("image/png", "aGk="),)))
    sdk_types.check(protocol, body)
    (message,) = body[field]
    assert [part.get("text") for part in message["content"]] == ["One.", None, "Two."]
    assert "aGk=" in json.dumps(message)


ALTERNATING_TEMPLATE = """
{%- for message in messages if message.role != "system" -%}
{%- if (message.role == "user") != (loop.index0 % 2 == 0) -%}{{ raise_exception("Roles must alternate.") }}{%- endif -%}
{{- "<|im_start|>" + message.role + "\n" + message.content + "<|im_end|>\n" -}}
{%- endfor -%}{{- "<|im_start|>assistant\n" -}}
"""


@pytest.mark.slow
@pytest.mark.anyio
async def test_llama_cpp_with_a_strict_template_takes_two_prompts_in_a_row(tmp_path, monkeypatch):
    (template := tmp_path / "strict.jinja").write_text(ALTERNATING_TEMPLATE)
    monkeypatch.setattr("tests.parts.CHAT_TEMPLATE", template)
    with llama_server(parallel=1, context=1024) as server:
        async with Orchestrator(home=tmp_path, providers=Providers({})) as orch:
            for provider, path in (("llamacpp", ""), ("openai", "/v1"), ("anthropic", "")):
                options = {"sources": [Inbox()], "max_output_tokens": 256, "retry": Retry(attempts=1)}
                agent = Agent(f"{provider}:smollm2", base_url=server.url + path, **options)
                result = await (await orch.start(agent)).run("Say hello.")
                assert result.outcome in ("completed", "budget_exhausted"), result.message
