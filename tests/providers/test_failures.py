import json
from email.utils import formatdate

import pytest

from actors.dispatch.endings import Lost, Rejected
from orchestrator.providers.failures import MAX_MESSAGE_CHARACTERS, failure_in_reply, refusal, scrub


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
        "Prompt exceeds max length",
        "Input does not fit in context length. The input has 359277 tokens, but the context length only supports 4096",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Trying to keep the first 111490 tokens when context the overflows.",
        "Input length 131393 exceeds the maximum allowed input length of 131040 tokens.",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
        "Prompt has 256468 tokens, but the configured context size is 256000 tokens",
        "prompt token count of 130000 exceeds the limit of 128000",
        "invalid params, context window exceeds limit",
        "Range of input length should be [1, 30720]",
        "litellm.ContextWindowExceededError",
        "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 300000 tokens.",
        "You passed 9000 input tokens. However, the model's context length is only 8192 tokens.",
        "Too many input tokens. Max input tokens: 8192, request input token count: 9000",
        "too many tokens: total number of tokens in the prompt cannot exceed 4081",
        "Total tokens of image and text exceed max message tokens",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
    ],
)
def test_overflow_is_known_in_each_provider_s_words(message):
    assert refused(400, message).failure.kind == "context_overflow"


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (429, "Your prepayment credits are depleted.", "no_credit"),
        (429, "Insufficient balance or no resource package. Please recharge.", "no_credit"),
        (400, "Budget has been exceeded! Current cost: 52.9, Max budget: 50.0", "no_credit"),
        (403, "Key limit exceeded (total limit).", "no_credit"),
        (429, "You exceeded your current quota, please check your plan and billing details.", "rate_limited"),
        (429, "insufficient_quota: Allocated quota exceeded, please increase your quota limit.", "rate_limited"),
        (429, "Rate limit reached on tokens per minute (TPM): Limit 5000, Used 4747, Requested 900.", "rate_limited"),
        (503, "Throttling: the input would exceed your tokens per minute.", "provider_error"),
        (400, "Invalid 'input[2].call_id': string too long.", "provider_error"),
        (400, "Invalid 'input[3].name': string exceeds maximum length 64", "provider_error"),
        (500, "context deadline exceeded (Client.Timeout or context cancellation while reading", "provider_error"),
        (504, "rpc error: code = DeadlineExceeded desc = context deadline exceeded", "provider_error"),
        (503, "Upstream failed: retry budget exceeded", "provider_error"),
    ],
)
def test_an_empty_account_a_rate_and_an_overflow_are_told_apart(status, message, kind):
    failure = refused(status, message).failure
    assert (failure.kind, failure.transient) == (kind, kind != "no_credit" and status != 400)


def test_no_header_makes_an_empty_account_worth_another_attempt():
    assert not refused(429, headers={"x-should-retry": "true"}, type="insufficient_quota").failure.transient


def test_an_error_in_a_stream_may_give_its_status_as_text_or_be_for_credit():
    assert failure_in_reply({"message": "Busy", "code": "503"}).transient
    assert failure_in_reply({"message": "No", "code": "insufficient_quota"}).kind == "no_credit"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:00 GMT", "date": "Mon, 01 Jan 2001 00:00:09 GMT"}, 0),
        ({"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}, None),
        *(({"retry-after": text}, None) for text in ("nan", "inf", "-1", "soon", "1 Jan 99999999999 00:00")),
    ],
)
def test_retry_after_is_read(headers, seconds):
    assert refused(429, headers=headers).failure.retry_after_seconds == seconds


@pytest.mark.parametrize("server_time", [1e9, 4e9])
def test_a_wait_given_as_a_date_is_by_the_server_s_clock(server_time):
    later = {"retry-after": formatdate(server_time + 7, usegmt=True), "date": formatdate(server_time, usegmt=True)}
    assert refused(429, headers=later).failure.retry_after_seconds == 7


def test_a_wait_can_be_in_gemini_s_body():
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
