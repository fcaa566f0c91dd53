import http.client
import json
import resource
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from decimal import Decimal

import httpx2
import pytest

from actors.errors import UsageError
from actors.usage import Usage
from orchestrator.testing import Call, Prices, RateLimit, Reject, Say, ScriptError, SimulatedProvider

USER = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "/v1/messages": {"model": "m", "stream": True, "max_tokens": 100, "messages": USER},
    "/v1/responses": {"model": "m", "stream": True, "input": "Hi"},
    "/v1/chat/completions": {"model": "m", "stream": True, "messages": USER, "stream_options": {"include_usage": True}},
    "/v1beta/models/m:streamGenerateContent?alt=sse": {"contents": [{"parts": [{"text": "Hi"}]}]},
}
CHAT = "/v1/chat/completions"


def connect(provider):
    return closing(http.client.HTTPConnection(provider.url.removeprefix("http://"), timeout=60))


def send(connection, path=CHAT, body=None):
    connection.request("POST", path, body or json.dumps(REQUESTS[path]).encode(), {"anthropic-version": "2023-06-01"})


def post(provider, path=CHAT, body=None):
    with connect(provider) as connection:
        send(connection, path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_script_that_runs_out_fails_the_request_and_the_block():
    with pytest.raises(ScriptError, match="ran out after 1 step"), SimulatedProvider(["Only"]) as provider:
        statuses = [post(provider)[0], post(provider)[0]]
    assert statuses == [200, 400]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Say({"answer": 1}),
        lambda: Say(calls=Call("f")),
        lambda: Say(calls=["f"]),
        lambda: Say(output_tokens=-1),
        lambda: Say(delay_seconds="1"),
        lambda: Call(len),
        lambda: Reject(200),
        lambda: RateLimit("3"),
        lambda: SimulatedProvider({"prompt": "answer"}),
        lambda: SimulatedProvider(None),
    ],
)
def test_a_wrong_step_is_refused_where_it_is_written(mistake):
    with pytest.raises(ScriptError):
        mistake()


def test_a_failed_assertion_in_a_script_reaches_the_test():
    def script(request):
        assert request.prompt == "Bye"

    with pytest.raises(ScriptError) as caught, SimulatedProvider(script) as provider:
        post(provider)
    assert isinstance(caught.value.__cause__, AssertionError)


def test_a_script_failure_ends_a_wait_and_is_noted_on_another_error():
    with pytest.raises(KeyError) as caught, SimulatedProvider(lambda request: 7) as provider:
        post(provider)
        with pytest.raises(ScriptError, match="7 is not a step"):
            provider.wait_for_requests(2)
        raise KeyError
    assert "7 is not a step" in caught.value.__notes__[0]


def test_waiting_for_a_request_that_never_comes_times_out():
    with SimulatedProvider("ok") as provider, pytest.raises(TimeoutError, match="0 of 1"):
        provider.wait_for_requests(1, timeout_seconds=0)


@pytest.mark.anyio
async def test_an_async_script_serves_an_async_client():
    async def script(request):
        return Say(request.prompt.upper(), chunks=1)

    with SimulatedProvider(script) as provider:
        async with httpx2.AsyncClient(timeout=None) as client:
            response = await client.post(provider.url + CHAT, json=REQUESTS[CHAT])
        await provider.await_requests(1)
    assert '"HI"' in response.text


def test_one_connection_serves_every_protocol_in_turn():
    with SimulatedProvider(Say("ok", delay_seconds=0.001, chunk_seconds=0.001)) as provider, connect(provider) as link:
        ports = set()
        for path in REQUESTS:
            send(link, path)
            link.getresponse().read()
            ports.add(link.sock.getsockname())
    assert (len(ports), provider.peak_in_flight) == (1, 1)
    assert [request.status for request in provider.requests] == [200] * 4


@pytest.mark.parametrize("path", REQUESTS)
def test_omitted_usage_is_billed_all_the_same(path):
    with SimulatedProvider(["ok", Say("ok", omit_usage=True)]) as provider:
        reported, omitted = (post(provider, path)[1] for _ in range(2))
    assert [any(word in text for word in ('_tokens":1', "TokenCount")) for text in (reported, omitted)] == [True, False]
    assert provider.invoice_usd == Decimal("0.000036")


def test_chat_completions_reports_usage_only_when_asked():
    with SimulatedProvider("ok") as provider:
        _, text = post(provider, body=json.dumps(REQUESTS[CHAT] | {"stream_options": None}))
    assert "[DONE]" in text
    assert "prompt_tokens" not in text


@pytest.mark.parametrize("path", REQUESTS)
def test_malformed_arguments_are_sent_as_written(path):
    with SimulatedProvider(Say(calls=[Call.raw("f", "{city: Oslo")], chunks=1)) as provider:
        assert ("MALFORMED_FUNCTION_CALL" if "v1beta" in path else '"{city: Oslo"') in post(provider, path)[1]


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("body", ["{", "[]", "{}", '{"model": "\\ud83d"}', '{"model": "m", "messages": 3, "input": 3}'])
def test_a_malformed_body_is_a_400(path, body):
    with SimulatedProvider([]) as provider:
        status, text = post(provider, path, body)
    assert status == 400
    assert json.loads(text)["error"]["message"] == provider.requests[0].error


def test_a_client_that_leaves_is_billed_in_full_and_a_held_stream_does_not_block_closing():
    with SimulatedProvider(Say("ok", output_tokens=1000, gate=threading.Event())) as provider:
        with connect(provider) as connection:
            send(connection)
        provider.wait_for_requests(1)
        assert provider.invoice_microusd == 15_003


@pytest.mark.slow
def test_thousands_of_streams_wait_at_one_gate():
    count = min(2000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 50)
    gate = threading.Event()
    with SimulatedProvider(Say("ok", gate=gate), keep_bodies=False) as provider, ExitStack() as stack:
        connections = [stack.enter_context(connect(provider)) for _ in range(count)]
        for connection in connections:
            send(connection)
        provider.wait_for_requests(count)
        gate.set()
        assert all(connection.getresponse().read().endswith(b"[DONE]\n\n") for connection in connections)
    assert (provider.peak_in_flight, provider.invoice_microusd) == (count, count * 18)
    assert len({request.id for request in provider.requests}) == count
    assert {(request.body, len(request.messages), request.prompt) for request in provider.requests} == {(b"", 0, "Hi")}


def test_the_long_context_tier_applies_to_every_token_of_a_request_past_it():
    prices = Prices("3", "15", cache_read="0.30", above={200_000: Prices("6", "22.50", cache_read="0.60")})
    assert prices.microusd(Usage(100_000, 100_000, output_tokens=10)) == 330_150
    assert prices.microusd(Usage(100_001, 100_000, output_tokens=10)) == 660_231


@pytest.mark.parametrize("rate", ["-1", "nan", "three"])
def test_a_bad_price_is_refused(rate):
    with pytest.raises(UsageError, match="not a price"):
        Prices(rate, "1")


@pytest.mark.slow
def test_the_environment_points_the_sdks_of_another_process_here():
    program = """
import anthropic, openai
from google import genai
user = [{"role": "user", "content": "Hi"}]
list(anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=user, stream=True))
list(openai.OpenAI().responses.create(model="m", input="Hi", stream=True))
with genai.Client() as client:
    list(client.models.generate_content_stream(model="m", contents="Hi"))
"""
    with SimulatedProvider("ok") as provider:
        subprocess.run([sys.executable, "-c", program], env=provider.environment(), check=True)
    assert [request.protocol for request in provider.requests] == ["anthropic", "openai-responses", "gemini"]
