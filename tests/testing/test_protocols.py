import threading
from contextlib import ExitStack

import anthropic
import httpx2
import openai
import pytest

from actors.usage import Usage
from orchestrator.testing import Call, Cut, Prices, RateLimit, Reject, Say, SimulatedProvider
from tests.testing.clients import API_ERRORS, SCHEMA, SYSTEM, Anthropic, Chat, Gemini, Responses


@pytest.fixture(params=[Anthropic, Responses, Chat, Gemini])
def connect(request):
    with ExitStack() as stack:

        def connect(script, **options):
            provider = stack.enter_context(SimulatedProvider(script, **options))
            client = request.param(provider.base_url(f"{request.param.provider}:m"))
            stack.callback(client.sdk.close)
            return provider, client

        yield connect


def refusal(client, messages, **options):
    with pytest.raises(API_ERRORS) as caught:
        client.ask(messages, **options)
    return caught.value


def test_text_streams_in_pieces_and_the_sdk_sees_what_is_billed(connect):
    provider, client = connect(Say("Grüße aus Köln 🎉!", chunks=5))
    pieces = []
    answer = client.ask([client.user("x" * 400)], cap=77, on_text=pieces.append)
    (request,) = provider.requests
    assert answer.text == "".join(pieces) == "Grüße aus Köln 🎉!"
    assert len(pieces) == 5
    # The prompt is 100 tokens, the system prompt 2 and the tool 21; the reply is 23 bytes.
    assert answer.usage == request.usage == Usage(input_tokens=123, output_tokens=6)
    assert provider.invoice_microusd == request.microusd == 123 * 3 + 6 * 15
    assert answer.request_id == request.id
    assert (request.protocol, request.model, request.max_output_tokens) == (client.protocol, "m", 77)
    assert (request.system, request.tool_names, request.tools[0].parameters) == (SYSTEM, ["weather"], SCHEMA)


def test_parallel_calls_and_reasoning_go_round_the_tool_loop(connect):
    calls = [Call("weather", city="Oslo"), Call("weather", city="Rome"), Call("clock", name="UTC")]
    provider, client = connect([Say("Looking.", calls=calls, reasoning="Three things."), "Cold.", "Bye."])
    messages = [client.user("Weather?")]
    first = client.ask(messages)
    assert first.text == "Looking."
    assert [call[1:] for call in first.calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Rome"}),
        ("clock", {"name": "UTC"}),
    ]
    messages += [*first.history, *client.results(first.calls)]
    messages += [*client.ask(messages).history, client.user("Thanks")]
    client.ask(messages)

    _, second, third = provider.requests
    assert [(result.name, result.text) for result in second.tool_results] == [
        ("weather", "ran weather"),
        ("weather", "ran weather"),
        ("clock", "ran clock"),
    ]
    assert (second.turn, second.prompt) == (1, "Weather?")
    assert (third.turn, third.prompt, third.first_prompt, third.tool_results) == (2, "Thanks", "Weather?", [])
    assert [message.role for message in third.messages] == ["user", "assistant", "tool", "assistant", "user"]


def test_exact_counts_are_reported_and_billed_by_class(connect):
    step = Say("Hi", input_tokens=200, cache_read_tokens=801, output_tokens=90, reasoning_tokens=40)
    provider, client = connect(step)
    assert client.ask([client.user("Hi")]).usage == Usage(200, 801, 0, 0, 90, 40)
    assert provider.invoice_microusd == 600 + 241 + 1350  # 240.3 for the reads, rounded up


def test_cache_writes_are_billed_as_far_as_the_protocol_can_report_them(connect):
    provider, client = connect(Say("Hi", input_tokens=1, cache_write_tokens=1000, cache_write_1h_tokens=400))
    assert client.ask([client.user("Hi")]).usage == provider.requests[0].usage
    writes = {"anthropic": 2250 + 2400, "gemini": 3000}.get(client.protocol, 3750)
    assert provider.invoice_microusd == 3 + writes + 15


def test_a_reply_stops_at_the_output_cap_unless_told_to_ignore_it(connect):
    _, client = connect(["word" * 100, Say("word" * 100, ignore_cap=True), "word" * 20])
    answers = [client.ask([client.user("Go")], cap=20) for _ in range(3)]
    assert [(a.text, a.capped, a.usage.output_tokens) for a in answers] == [
        ("word" * 20, True, 20),
        ("word" * 100, False, 100),
        ("word" * 20, False, 20),
    ]


def test_a_cut_stream_gives_its_text_and_is_billed_in_full(connect):
    provider, client = connect(Cut("Half of it", input_tokens=10, output_tokens=500))
    pieces = []
    with pytest.raises((httpx2.RemoteProtocolError, anthropic.APIConnectionError, openai.APIConnectionError)):
        client.ask([client.user("Go")], on_text=pieces.append)
    assert "".join(pieces) == "Half of it"
    assert provider.invoice_microusd == 7530


def test_a_gate_holds_the_stream_after_its_first_text(connect):
    gate, in_flight = threading.Event(), []
    provider, client = connect(Say("one two", chunks=2, gate=gate))

    def on_text(text):
        in_flight.append(provider.in_flight)
        gate.set()

    assert client.ask([client.user("Go")], on_text=on_text).text == "one two"
    assert in_flight == [1, 0]


def test_rejections_are_the_protocols_own_errors_and_cost_nothing(connect):
    provider, client = connect([RateLimit(retry_after_seconds=7), Reject(503, "Down for lunch")])
    limited, down = (refusal(client, [client.user("Go")]) for _ in range(2))
    assert (limited.response.status_code, limited.response.headers["retry-after"]) == (429, "7")
    assert down.response.status_code == 503
    assert "Down for lunch" in str(down)
    assert provider.invoice_microusd == 0
    assert [request.status for request in provider.requests] == [429, 503]


def test_another_model_may_serve_and_sets_the_price(connect):
    prices = {"any:m": Prices(1, 1), "dear": Prices(10, 10)}
    step = Say("Hi", served_model="dear", service_tier="priority", input_tokens=4)
    provider, client = connect(step, prices=prices)
    answer = client.ask([client.user("Hi")])
    assert (answer.model, provider.invoice_microusd) == ("dear", 50)
    assert client.protocol == "gemini" or answer.tier == "priority"  # that SDK has no field for the tier
    unknown = refusal(client, [client.user("Hi")], model="misspelt")
    assert unknown.response.status_code == (400 if client.protocol == "openai-responses" else 404)


def test_an_image_counts_a_fixed_number_of_tokens(connect):
    provider, client = connect("A cat")
    assert client.ask([client.image()]).usage.input_tokens == 1023
    assert provider.requests[0].messages[0].images == 1


def test_overflow_is_the_protocols_own_400(connect):
    provider, client = connect(["Fits"], window_tokens=2000)
    error = refusal(client, [client.user("x" * 8000)])
    assert error.response.status_code == 400
    assert client.overflow in f"{error} {getattr(error, 'code', None)}"
    assert provider.invoice_microusd == 0
    assert client.ask([client.user("x" * 3000)]).text == "Fits"


def test_invalid_conversations_are_refused_and_take_no_step(connect):
    provider, client = connect([Say(calls=[Call("weather"), Call("clock")]), "Done"])
    question = client.user("Go")
    first = client.ask([question])
    results = client.results(first.calls)
    for messages in (
        [question, *first.history, question],
        [question, *first.history, *client.results(first.calls[:1])],
        [question, *first.history, question, *results],
        [question, *first.history, *results, *results],
        [question, *results],
        [client.empty()],
    ):
        assert refusal(client, messages).response.status_code == 400
    assert client.ask([question, *first.history, *results]).text == "Done"
    assert [request.microusd > 0 for request in provider.requests] == [True, *[False] * 6, True]
