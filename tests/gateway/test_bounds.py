"""Requests whose cost their bytes don't show, through a real gateway. The simulated provider's invoice is the truth."""

import shlex
import unicodedata
from decimal import Decimal

import pytest

from orchestrator import Orchestrator, sign_card
from orchestrator.cli.main import main
from orchestrator.testing import Prices, Quirks, Say, SimulatedProvider, offline
from tests.gateway.calling import BY_OUTPUT, CHAT, PATHS, ask, body, client_of, message_of
from tests.parts import llama_server

pytestmark = pytest.mark.anyio
ENDLESS = Say("On and on.", output_tokens=100_000)
BY_INPUT = Prices(input=10, output=0)
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}


async def post(gateway, path, document):
    async with client_of(gateway, **{"anthropic-version": "2023-06-01"}) as client:
        return await client.post(path, json=document)


@pytest.mark.parametrize(
    ("path", "document", "replies"),
    [
        (CHAT, body(cap=None, n=4), 4),
        (PATHS["gemini"], body("gemini", cap=None, generation_config={"candidate_count": 4}), 4),
        ("/deepseek/v1/chat/completions", body(cap=None, max_completion_tokens=50_000), 1),
        ("/ollama/v1/chat/completions", body(cap=None, max_tokens=-1), 1),
        ("/llamacpp/v1/chat/completions", body(cap=300, n_predict=50_000), 1),
    ],
)
async def test_endless_replies_stop_at_the_ceiling_however_they_are_asked_for(path, document, replies):
    async with offline(ENDLESS, prices=BY_OUTPUT) as orch, orch.gateway(max_usd="0.10") as gateway:
        assert [(await post(gateway, path, document)).status_code for _ in range(2)] == [200, 402]
        assert (await gateway.cost()).usd == orch.provider.invoice_usd == Decimal("0.10")
    assert orch.provider.requests[0].max_output_tokens == 10_000 // replies


@pytest.mark.parametrize(("max_usd", "budget"), [("0.04", 3_000), ("0.01", None)])
async def test_a_request_that_thinks_is_lowered_with_its_budget_or_refused(max_usd, budget):
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    async with offline(ENDLESS, prices=BY_OUTPUT) as orch, orch.gateway(max_usd=max_usd) as gateway:
        response = await post(gateway, PATHS["anthropic"], body(cap=20_000, thinking=thinking))
    assert response.status_code == (200 if budget else 402)
    assert [request.json["thinking"]["budget_tokens"] for request in orch.provider.requests] == [budget] * bool(budget)


@pytest.mark.parametrize(("max_usd", "status"), [("1.99", 402), ("2", 200)])
async def test_stored_state_needs_room_for_the_whole_window(max_usd, status):
    async with offline(Say(input_tokens=200_000), prices=BY_INPUT) as orch, orch.gateway(max_usd=max_usd) as gateway:
        assert (await ask(gateway, "openai-responses", previous_response_id="resp_1")).status_code == status
    assert orch.provider.invoice_usd == (2 if status == 200 else 0)


async def test_a_document_in_the_body_fits_a_small_ceiling_once_it_is_counted():
    async with offline("Read.", prices=BY_INPUT) as orch, orch.gateway(max_usd="0.05") as gateway:
        assert (await post(gateway, PATHS["anthropic"], body(prompt=[PDF]))).status_code == 200
    assert len(orch.provider.count_requests) == 1


async def test_a_large_image_is_held_as_an_image():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "AAAA" * 500_000}}
    async with offline("A cat.", prices=BY_INPUT) as orch, orch.gateway(max_usd="0.025") as gateway:
        assert (await ask(gateway, prompt=[image])).status_code == 200


async def test_text_that_a_tokenizer_expands_cannot_pass_the_ceiling():
    quirks = Quirks(tokenizer=lambda text: len(unicodedata.normalize("NFKC", text).encode()))
    async with offline("Yes.", prices=BY_INPUT, quirks=quirks) as orch, orch.gateway(max_usd="0.50") as gateway:
        assert [(await ask(gateway, prompt="\ufdfa" * 1_000)).status_code for _ in range(2)] == [200, 402]
    assert orch.provider.invoice_usd == Decimal("0.33")


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("/openai/v1/embeddings", {"model": "m", "input": ["abcd" * 9, "abcd"], "dimensions": 4_096}),
        ("/mistral/v1/embeddings", {"model": "m", "input": list(range(10))}),
        ("/gemini/v1beta/models/m:embedContent", {"content": {"parts": [{"text": "abcd" * 10}]}}),
        ("/gemini/v1beta/models/m:batchEmbedContents", {"requests": [{"content": {"parts": [{"text": "abcd"}]}}] * 10}),
    ],
)
async def test_embeddings_are_booked(path, document):
    async with offline("", prices=BY_INPUT) as orch, orch.gateway(max_usd="0.02") as gateway:
        assert (await post(gateway, path, document)).status_code == 200
        assert (await gateway.cost()).usd == orch.provider.invoice_usd == Decimal("0.0001")
    assert orch.provider.requests[0].json == document


@pytest.mark.parametrize(
    ("fields", "status", "prices"),
    [
        ({"speed": "fast"}, 402, []),
        ({"inference_geo": "us"}, 402, []),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 400, ["6"]),
    ],
)
async def test_the_command_in_a_refusal_lets_the_request_through(fields, status, prices, tmp_path, monkeypatch):
    document = body(prompt="Cache me. " * 1_000, model="claude-opus-5-6", **fields)
    with SimulatedProvider("Done.") as provider:
        for name, value in provider.environment().items():
            monkeypatch.setenv(name, value)
        home = tmp_path / "home"
        sign_card(home, "anthropic:claude-opus-5-6", input=3, output=15, cache_write=4, context_window=200_000)
        async with Orchestrator(home=home) as orch, orch.gateway(max_usd="1") as gateway:
            refused = await post(gateway, PATHS["anthropic"], document)
        assert (refused.status_code, provider.requests) == (status, [])
        command = message_of(refused).rpartition(": orchestrator ")[2].removesuffix("USD")
        assert main([*shlex.split(command), *prices, "--yes"]) == 0
        async with Orchestrator(home=home) as orch, orch.gateway(max_usd="1") as gateway:
            assert (await post(gateway, PATHS["anthropic"], document)).status_code == 200
            assert (await gateway.cost()).usd > 0


@pytest.fixture(scope="module")
def llama():
    with llama_server(parallel=1, context=2_048) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    "caps", [{}, {"max_tokens": -1}, {"max_tokens": 3, "n_predict": -1}, {"max_completion_tokens": None}]
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_llama_cpp_obeys_the_cap_that_it_is_sent(llama, caps, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMACPP_BASE_URL", llama.url)
    sign_card(tmp_path, "llamacpp:smollm2", input=1, output=1, context_window=2_048)
    async with Orchestrator(home=tmp_path) as orch, orch.gateway(max_usd="1", max_output_tokens=3) as gateway:
        await post(gateway, "/llamacpp/v1/chat/completions", body(cap=None, model="smollm2", ignore_eos=True, **caps))
        assert (await gateway.result()).usage.output_tokens == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
@pytest.mark.parametrize("protocol", ["anthropic", "openai-responses"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_llama_cpp_keeps_within_its_hold_in_its_other_protocols(llama, protocol, name, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", llama.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{llama.url}/v1")
    for provider in ("anthropic", "openai"):
        sign_card(tmp_path, f"{provider}:smollm2", input=0, cache_read=0, output=1, context_window=2_048)
    document = body(protocol, cap=16, model="smollm2", ignore_eos=True) | {name: 20}
    async with Orchestrator(home=tmp_path) as orch, orch.gateway(max_usd="1") as gateway:
        await post(gateway, PATHS[protocol], document)
        assert (await gateway.result()).outcome == "completed" and (await gateway.cost()).usd > 0
