import json
import time
from email.utils import formatdate

import pytest

from actors.dispatch.endings import Lost, Rejected
from orchestrator.providers.failures import MAX_MESSAGE_CHARACTERS, refusal, scrub


def refused(status, message="No", headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return refusal("openai-chat", status, headers or {}, body, "")


@pytest.mark.parametrize(
    ("status", "kind", "transient"),
    [
        (400, "provider_error", False),
        (401, "authentication", False),
        (403, "authentication", False),
        (408, "provider_error", True),
        (409, "provider_error", True),
        (429, "rate_limited", True),
        (500, "provider_error", True),
        (529, "provider_error", True),
    ],
)
def test_a_status_is_transient_as_in_the_sdks(status, kind, transient):
    ending = refused(status)
    assert (ending.status, ending.failure.kind, ending.failure.transient) == (status, kind, transient)
    assert refused(status, headers={"x-should-retry": str(not transient).lower()}).failure.transient != transient


@pytest.mark.parametrize(
    "message",
    [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 197000 + 8192 > 200000",
        "Your input exceeds the context window of this model.",
        "This model's maximum context length is 131072 tokens.",
        "The input token count (34000) exceeds the maximum number of tokens allowed (32768).",
        "request (3012 tokens) exceeds the available context size (2048 tokens)",
    ],
)
def test_overflow_is_known_in_each_provider_s_words(message):
    assert refused(400, message).failure.kind == "context_overflow"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:00 GMT"}, 0),
        *(({"retry-after": text}, None) for text in ("nan", "inf", "-1", "soon", "1 Jan 99999999999 00:00")),
    ],
)
def test_retry_after_is_read(headers, seconds):
    assert refused(429, headers=headers).failure.retry_after_seconds == seconds


def test_a_wait_can_be_a_date_or_in_gemini_s_body():
    later = {"retry-after": formatdate(time.time() + 1000, usegmt=True)}
    assert 900 < refused(429, headers=later).failure.retry_after_seconds <= 1000
    assert refused(429, details=[{"retryDelay": "7.5s"}]).failure.retry_after_seconds == 7.5


@pytest.mark.parametrize(
    ("protocol", "status", "body", "ending"),
    [
        ("openai-chat", 401, b'{"detail": "Unauthorized"}', Rejected),
        ("openai-chat", 503, b'{"object": "error", "message": "Busy"}', Rejected),
        ("gemini", 400, b'[{"error": {"message": "No"}}]', Rejected),
        ("openai-chat", 503, b'{"message": "Service Unavailable"}', Lost),
        ("anthropic", 429, b"<html>Slow down</html>", Lost),
        ("anthropic", 503, b"", Lost),
        ("anthropic", 307, b'{"error": {"message": "Moved"}}', Lost),
    ],
)
def test_only_the_protocol_s_own_error_is_a_rejection(protocol, status, body, ending):
    assert isinstance(refusal(protocol, status, {}, body, ""), ending)


def test_scrubbed_text_has_no_key_or_escape_code_and_is_short():
    assert scrub("Bad sk-secret-1, sk-se****et-1\x1b[2J", "sk-secret-1") == "Bad [key], [key] [2J"
    assert scrub("max x", "x") == "max [key]"
    assert len(scrub("a" * 10**6, "")) <= MAX_MESSAGE_CHARACTERS
