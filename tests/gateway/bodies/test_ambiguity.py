"""A body that could be read in two ways is refused, and a large one takes no more than its share."""

import tracemalloc

import pytest

from orchestrator.gateway.refusal import Refusal
from tests.gateway.bodies.asking import ALL, CHAT, GEMINI, MESSAGES, RESPONSES, Asked, body, refusal


@pytest.mark.parametrize("path", ALL)
@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b'{"model":"m","model":"m"}', "'model' twice"),
        (b'{"model":"m","\\u006dodel":"dear"}', "'model' twice"),
        (b'{"model":"m","a":[{"b":{"c":1,"c":2}}]}', "'c' twice"),
        (b'{"model":"m","a":1,"a":"\\u003a"}', "'a' twice"),
        (b'{"model":"m","a":1,"a":"\\u003A"}', "'a' twice"),
        (b'{"model":"m","a":"\\ud800","a":1}', "'a' twice"),
        (b'{"model":"m","Model":"dear"}', "Write model"),
        (b'{"model":"m","a":NaN}', "NaN"),
        (b'{"model":"m","a":-Infinity}', "Infinity"),
        (b'{"model":"m"}{"model":"dear"}', "not valid JSON"),
        (b'{"model":"m",}', "not valid JSON"),
        (b'\xef\xbb\xbf{"model":"m"}', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"model":"m","a":"\xff"}', "not UTF-8"),
        ('{"model":"m"}'.encode("utf-16"), "not UTF-8"),
        (b'[{"model":"m"}]', "not a JSON object"),
        pytest.param(b'{"model":"m","a":%b}' % (b"[" * 300 + b"]" * 300), "nested", id="deep"),
        pytest.param(b'{"model":"m","a":%b}' % (b"[" * 50_000), "nested", id="deeper"),
    ],
)
def test_json_that_servers_would_read_differently_is_refused(path, data, named):
    assert named in refusal(path, data, "bad_body")


@pytest.mark.parametrize(
    ("path", "document"),
    [
        (CHAT, body(CHAT, MAX_TOKENS=9)),
        (CHAT, body(CHAT) | {"max_to\N{KELVIN SIGN}en\N{LATIN SMALL LETTER LONG S}": 9}),
        (CHAT, body(CHAT, N=9)),
        (CHAT, body(CHAT, stream=True, stream_options={"include_usage": True, "Include_Usage": False})),
        (CHAT, body(CHAT, {"type": "text", "Type": "image_url"})),
        (CHAT, body(CHAT, stream="true")),
        (CHAT, body(CHAT, n="2")),
        (CHAT, body(CHAT, n=129)),
        (CHAT, body(CHAT, service_tier=["priority"])),
        (CHAT, body(CHAT, service_tier="flex; rm")),
        (CHAT, body(CHAT, model=" m")),
        (CHAT, body(CHAT, model="m\n")),
        (CHAT, body(CHAT, model=None)),
        (CHAT, body(CHAT, model={"id": "m"})),
        (MESSAGES, body(MESSAGES, tools=[{"name": "t", "TYPE": "web_search_20250305"}])),
        (RESPONSES, body(RESPONSES, Previous_Response_Id="resp_1")),
        (GEMINI, body(GEMINI, generationConfig={}, generation_config={})),
        (GEMINI, body(GEMINI, generationConfig={"maxOutputTokens": 5, "max_output_tokens": 9_000})),
        (GEMINI, body(GEMINI, generationConfig={"Max_Output_Tokens": 5})),
        (GEMINI, body(GEMINI, generationConfig=[{"maxOutputTokens": 5}])),
        (GEMINI, body(GEMINI, {"inlineData": {"mimeType": "image/png", "mime_type": "video/mp4"}})),
        (GEMINI, body(GEMINI, model="models/dear")),
    ],
)
def test_a_field_that_servers_would_read_differently_is_refused(path, document):
    refusal(path, document, "bad_body")


def test_a_schemas_own_names_may_be_in_any_case():
    schema = {"type": "object", "properties": {"Model": {}, "model": {}, "TYPE": {"description": "a\\u003ab"}}}
    assert Asked(MESSAGES, body(MESSAGES, tools=[{"name": "t", "input_schema": schema}], Metadata=1)).sent()


@pytest.mark.slow
def test_millions_of_tiny_values_are_refused_before_they_are_parsed():
    data = b'{"model":"m","messages":[%b{}]}' % (b"{}," * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal) as caught:
            Asked(CHAT, data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (caught.value.status, caught.value.reason, peak < 2 * len(data)) == (413, "too_large", True)


def test_text_with_as_many_commas_is_not_taken_for_values():
    assert Asked(CHAT, body(CHAT, {"type": "text", "text": '{"a":1},' * 300_000})).bound > 2_400_000
