"""What a provider's error means: its kind, whether to try again and when, and what to tell a person."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from actors.dispatch.endings import Failure, FailureKind, Lost, Rejected
from orchestrator.providers import advice, wordings
from orchestrator.providers.advice import Asked
from orchestrator.providers.clouds.cloud import CLOUDS
from orchestrator.providers.wire_json import Json, load

MAX_MESSAGE_CHARACTERS = 2000

_MASKED_KEY = re.compile(r"(?<![\w-])[\w-]+\*{3,}[\w-]*")
_STATUS = re.compile(r"[0-9]{3}")  # LiteLLM gives it as text.
_WAIT_IN_WORDS = re.compile(r"try again in ([0-9.]{1,12}) ?(ms|s)")
# An error inside a stream has no status of its own, only one of these names.
_STATUS_OF_NAME = {
    "context_length_exceeded": 400,
    "invalid_prompt": 400,
    "invalid_request_error": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "billing_error": 402,
    "permission_error": 403,
    "model_not_found": 404,
    "not_found_error": 404,
    "request_too_large": 413,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
    "slow_down": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_LASTING = ("context_overflow", "no_credit")  # Asking again changes nothing, whatever the status.
_NEXT_STEP: dict[FailureKind, str] = {
    "authentication": "Check the key and what it may access.",
    "no_credit": "Add credit to the provider's account, or raise its spending limit.",
    "rate_limited": "Wait, run fewer agents at once, or check the account's quota.",
    "context_overflow": "Compact the session, shorten the prompt or lower max_output_tokens.",
}


def refusal(
    protocol: str, status: int, headers: Mapping[str, str], body: bytes, request_id: str, asked: Asked | None = None
) -> Rejected | Lost:
    """The ending of a response that is not a success. Only the protocol's own error shows that no model ran."""
    error = _own_error(protocol, status, body, _is_clouds(status, headers, asked)) if status >= 400 else None
    if error is not None:
        failure = _classify(error, status, f"The provider answered HTTP {status}", protocol, asked)
    elif status < 400:
        message = f"The server answered HTTP {status}, and no redirect is followed. Set the base URL to the final one."
        failure = Failure("provider_error", message)
    else:
        lead = f"The server answered HTTP {status} without this protocol's error reply"
        failure = _classify({}, status, lead, protocol, asked)
    transient = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), failure.transient)
    wait = _retry_after(headers)
    failure = replace(
        failure,
        transient=transient and failure.kind not in _LASTING,
        retry_after_seconds=failure.retry_after_seconds if wait is None else wait,
    )
    return Lost(failure, None, request_id) if error is None else Rejected(status, failure, request_id)


def failure_in_reply(error: object) -> Failure:
    """An error that came under HTTP 200."""
    fields: Json = error if isinstance(error, dict) else {"message": error}
    statuses = (_usual_status(fields.get(name)) for name in ("status_code", "code", "type"))
    status = next(filter(None, statuses), 400)
    if fields.get("code") == "tool_use_failed":  # Groq's model wrote a bad call, which it may not do again.
        status = 500
    return _classify(fields, status, "The provider failed in mid-reply")


def refusal_in_reply(error: object, request_id: str, asked: Asked | None) -> Rejected | None:
    """The ending of an error that came under HTTP 200 before any output. None unless its code has a usual status."""
    # A type is too broad to vouch for a code that we don't know: Groq calls a model's bad output an invalid request.
    if not isinstance(error, dict) or (status := _usual_status(error.get("code") or error.get("type"))) is None:
        return None
    if "failed_generation" in error or wordings.QUOTES_OUTPUT.search(str(error.get("message"))):
        return None
    lead = f"The provider refused inside its reply, as with HTTP {status}"
    failure = _classify(error, status, lead, asked.route.protocol if asked else "", asked)
    # The headers left before the error arose, so only its words can name a wait.
    if failure.retry_after_seconds is None and (wait := _WAIT_IN_WORDS.search(failure.message)):
        seconds = _seconds(wait[1])
        failure = replace(failure, retry_after_seconds=seconds and seconds / (1000 if wait[2] == "ms" else 1))
    return Rejected(status, failure, request_id)


def scrub(text: str, key: str) -> str:
    """Make a server's words fit to store and show: no key, one line, no control characters, a bounded length."""
    if key:
        # A short stand-in, as local servers take, also occurs inside ordinary words.
        text = text.replace(key, "[key]") if len(key) >= 8 else re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text)
    if len(text) > MAX_MESSAGE_CHARACTERS:
        text = f"{text[: MAX_MESSAGE_CHARACTERS - 205]} ... {text[-200:]}"
    if "***" in text:
        text = _MASKED_KEY.sub("[key]", text)
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def _usual_status(code: object) -> int | None:
    name = str(code)
    status = int(name) if _STATUS.fullmatch(name) else _STATUS_OF_NAME.get(name, 0)
    return status if 400 <= status < 600 else None


def _is_clouds(status: int, headers: Mapping[str, str], asked: Asked | None) -> bool:
    """Whether a bare message is the cloud's own. A 5xx that AWS doesn't name could be a proxy's."""
    return asked is not None and asked.route.provider in CLOUDS and (status < 500 or "x-amzn-errortype" in headers)


def _own_error(protocol: str, status: int, body: bytes, takes_bare_message: bool = False) -> Json | None:
    try:
        document = load(body)
    except (ValueError, RecursionError):
        return None
    if isinstance(document, list) and document:  # Google wraps the errors of streaming calls.
        document = document[0]
    if not isinstance(document, dict):
        return None
    error = document.get("error")
    if isinstance(error, dict) and isinstance(error.get("message"), str):
        return error
    # Bedrock's runtime, and the front door of Azure.
    if takes_bare_message and isinstance(said := document.get("message") or document.get("Message"), str):
        return {"message": said}
    if protocol != "openai-chat":
        return None
    if document.get("object") == "error":  # Mistral and vLLM
        return document
    # Compatible servers refuse in looser shapes. With a 5xx, these could as well be a gateway's, after the model ran.
    said = error or document.get("message") or document.get("detail")
    return {**document, "message": said} if said and status < 500 else None


def _classify(error: Json, status: int, lead: str, protocol: str = "", asked: Asked | None = None) -> Failure:
    said = str(error.get("message") or error.get("code") or error.get("type") or "").strip()
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's upstream error
        said = f"{said}: {metadata['raw']}"
    evidence = f"{error.get('code')} {error.get('type')} {said}"[:MAX_MESSAGE_CHARACTERS]
    kind, change = _kind(status, evidence), ""
    if over := wordings.OVER_A_MINUTE.search(evidence):  # No wait is long enough, so the request has to shrink.
        change = advice.for_limit_per_minute(asked, int(over[1]), int(over[2]))
        kind = "provider_error" if change else "context_overflow"
    elif kind == "provider_error" and (status in (404, 410) or wordings.NO_SUCH_MODEL.search(evidence)):
        change = advice.for_missing_model(protocol, asked, status)
    elif kind == "provider_error" and status in (400, 422):
        change = advice.for_setting(asked, evidence)
    transient = kind not in _LASTING and not over and (status in (408, 409, 429) or status >= 500)
    usual = _NEXT_STEP.get(kind, "It may pass." if transient else "Check the model and settings.")
    next_step = change or (usual if error else "Check the base URL, and any proxy or gateway on the way.")
    cause = f"{lead}: {said.rstrip('.')}" if said else lead
    return Failure(kind, f"{cause}. {next_step}", transient, _retry_delay(error.get("details")), over is not None)


def _kind(status: int, evidence: str) -> FailureKind:
    if status == 402 or (wordings.NO_CREDIT.search(evidence) and not wordings.ONLY_A_RATE.search(evidence)):
        return "no_credit"
    if status == 429:
        return "rate_limited"
    if wordings.OVERFLOW.search(evidence) and not wordings.RATE_LIMIT.search(evidence):
        return "context_overflow"
    return "authentication" if status in (401, 403) or wordings.BAD_KEY.search(evidence) else "provider_error"


def _retry_delay(details: Any) -> float | None:
    """Read the wait that Gemini puts in an error's body, as in {"retryDelay": "7s"}."""
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and "retryDelay" in detail:
            return _seconds(str(detail["retryDelay"]).removesuffix("s"))
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _seconds(value)) is not None or not value:
        return seconds
    # Both dates are by the server's clock. Ours may be wrong, or may step, so with no `Date` the usual backoff is used.
    until, now = _moment(value), _moment(headers.get("date", ""))
    return None if until is None or now is None else max(0.0, until - now)


def _moment(text: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    try:
        return mktime_tz(date) if (date := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None
