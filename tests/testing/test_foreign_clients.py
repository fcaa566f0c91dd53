"""What the simulated provider does for programs other than our agents: whole replies, `n`, embeddings and listings."""

import anthropic
import httpx2
import openai
import pytest
from google import genai

from actors.usage import Usage
from orchestrator.testing import Call, Cut, Prices, Say, SimulatedProvider

USER = [{"role": "user", "content": "Weather?"}]
STEP = Say("Looking.", calls=[Call("weather", city="Oslo")], reasoning="Hm.", output_tokens=50)


def openai_client(provider, model="openai:m"):
    return openai.OpenAI(base_url=provider.base_url(model), api_key="key", max_retries=0)


def anthropic_client(provider):
    return anthropic.Anthropic(base_url=provider.url, api_key="key", max_retries=0)


def gemini_client(provider):
    return genai.Client(api_key="key", vertexai=False, http_options={"base_url": provider.url})


def test_each_sdk_reads_a_reply_that_is_not_streamed():
    with SimulatedProvider(STEP) as provider, openai_client(provider) as client:
        chat = client.chat.completions.create(model="m", messages=USER)
        response = client.responses.create(model="m", input="Weather?")
        with anthropic_client(provider) as claude:
            message = claude.messages.create(model="m", max_tokens=99, messages=USER)
        with gemini_client(provider) as gemini:
            content = gemini.models.generate_content(model="m", contents="Weather?")
    for reply in (chat, response, message):
        type(reply).model_validate(reply.to_dict())
    assert chat.choices[0].message.content == response.output_text == message.content[1].text == "Looking."
    assert content.parts[1].text == "Looking."
    assert chat.choices[0].message.tool_calls[0].function.arguments == response.output[-1].arguments
    assert message.content[2].input == content.function_calls[0].args == {"city": "Oslo"}
    assert chat.usage.completion_tokens == response.usage.output_tokens == message.usage.output_tokens == 50
    assert content.usage_metadata.total_token_count == 52
    assert provider.invoice_microusd == 4 * (2 * 3 + 50 * 15)


def test_a_whole_reply_that_is_cut_is_billed_in_full():
    with SimulatedProvider(Cut("Hi", output_tokens=50)) as provider, pytest.raises(httpx2.RemoteProtocolError):
        httpx2.post(f"{provider.url}/v1/chat/completions", json={"model": "m", "messages": USER})
    assert provider.requests[0].usage.output_tokens == 50


def test_each_of_several_replies_may_use_the_whole_cap():
    with SimulatedProvider(Say("Hello there.", output_tokens=500)) as provider, openai_client(provider) as client:
        chat = client.chat.completions.create(model="m", messages=USER, n=3, max_tokens=100)
        chunks = list(client.chat.completions.create(model="m", messages=USER, n=3, max_tokens=100, stream=True))
        with gemini_client(provider) as gemini:
            config = {"candidate_count": 3, "max_output_tokens": 100}
            content = gemini.models.generate_content(model="m", contents="Weather?", config=config)
    assert len(chat.choices) == len(content.candidates) == len({chunk.choices[0].index for chunk in chunks}) == 3
    assert [request.usage.output_tokens for request in provider.requests] == [300] * 3


@pytest.mark.parametrize(
    ("model", "caps", "billed"),
    [
        ("openai-chat:m", {}, 60_000),
        ("openai-chat:m", {"max_completion_tokens": None, "max_tokens": 7}, 7),
        ("deepseek:m", {"max_completion_tokens": 7}, 60_000),
        ("llamacpp:m", {"max_tokens": 7, "n_predict": 9}, 9),
    ],
)
def test_only_a_cap_that_the_server_obeys_limits_the_bill(model, caps, billed):
    with SimulatedProvider(Say("Hi", output_tokens=60_000)) as provider, openai_client(provider, model) as client:
        assert (
            client.chat.completions.create(model="m", messages=USER, extra_body=caps).usage.completion_tokens == billed
        )


def test_embeddings_are_billed_for_their_input_alone():
    with SimulatedProvider("unused") as provider, openai_client(provider) as client:
        texts = client.embeddings.create(model="m", input=["12345678", "abcd"], dimensions=5)
        floats = client.embeddings.create(model="m", input="abcd", dimensions=5, encoding_format="float")
        client.embeddings.create(model="m", input=[[1, 2, 3], [4]])
        with gemini_client(provider) as gemini:
            batch = gemini.models.embed_content(model="m", contents=["abcd"], config={"output_dimensionality": 5})
    assert texts.data[0].embedding != texts.data[1].embedding == floats.data[0].embedding == batch.embeddings[0].values
    assert texts.usage.prompt_tokens == 3
    assert [request.usage for request in provider.requests] == [Usage(3), Usage(1), Usage(4), Usage(1)]


def test_each_sdk_lists_the_models_that_have_prices():
    prices = dict.fromkeys(("openai:a", "b"), Prices(1, 2))
    with SimulatedProvider([], prices=prices) as provider, openai_client(provider) as client:
        with anthropic_client(provider) as claude, gemini_client(provider) as gemini:
            assert [model.id for model in (*client.models.list(), *claude.models.list())] == ["a", "b"] * 2
            assert [model.name for model in gemini.models.list()] == ["models/a", "models/b"]
        assert len(httpx2.get(f"{provider.url}/v1beta/models").json()["models"]) == 2  # With no key.
        assert client.models.retrieve("b").id == "b"
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("c")
    assert not provider.requests


def test_a_probe_with_head_is_answered():
    with SimulatedProvider([]) as provider, httpx2.Client(base_url=provider.url) as client:
        assert [client.head("/api/hello").status_code, client.get("/v1/models").status_code] == [404, 200]
