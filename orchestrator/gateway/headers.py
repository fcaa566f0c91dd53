"""Which headers cross the gateway, in each direction, and the head of a response."""

from dataclasses import replace
from http import HTTPStatus

from actors.budget.admission import Quote
from actors.budget.entries import Tags
from actors.errors import UsageError
from orchestrator.gateway.refusal import Refusal
from orchestrator.tags import check_tags, parse_tags

TAGS = "x-orchestrator-tags"
LOWERED_CAP = "x-orchestrator-max-output-tokens"

# These describe one connection, or a body's form on it.
_OF_ONE_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"}
    | {"content-length", "content-encoding"}
)
_KEYS = ("x-api-key", "x-goog-api-key", "api-key")
_NOT_SENT = _OF_ONE_HOP.union(
    ("host", "expect", "accept-encoding", "content-type", TAGS),
    ("authorization", "proxy-authorization", "cookie", *_KEYS),
    # With these, the provider would answer another call than the one that was bounded, or leave out its usage.
    ("x-http-method-override", "x-http-method", "x-method-override", "x-goog-fieldmask"),
)
# These would speak for the gateway's own address.
_NOT_RETURNED = _OF_ONE_HOP.union(("set-cookie", "alt-svc", "strict-transport-security"))
_PICK_A_TIER = ("x-vertex-ai-llm-request-type", "x-vertex-ai-llm-shared-request-type")
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def keys_in(headers: dict[str, str]) -> list[str]:
    """A client that has two ways to send a key may fill both."""
    keys = [headers[name] for name in _KEYS if name in headers]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [key for key in (token.strip() if scheme.lower() == "bearer" else "", *keys) if key]


def tags_in(headers: dict[str, str]) -> Tags:
    if not (written := headers.get(TAGS)):
        return ()
    try:
        pairs = written.encode("latin-1").decode().split(",")
        return check_tags(parse_tags(filter(str.strip, pairs)))
    except (UsageError, UnicodeError) as error:
        cause = error if isinstance(error, UsageError) else "Write it in UTF-8."
        raise Refusal(400, "bad_tags", f"The header {TAGS} can't be read. {cause}") from None


def widened(quote: Quote, headers: dict[str, str]) -> Quote:
    """The quote, given the headers that change a cost. Raises `Refusal` for one that can't be priced."""
    for name in _PICK_A_TIER:
        if name in headers:
            raise Refusal(400, "unpriced_usage", f"The header {name} picks a tier that no card prices. Leave it out.")
    bound, terms = quote.input_bound_tokens or 0, quote.terms
    is_held_at_window = terms and bound >= (terms.input_limit_tokens or terms.window_tokens)
    if is_held_at_window and "context-1m" in headers.get("anthropic-beta", "").lower():
        return replace(quote, input_bound_tokens=max(bound, 1_000_000))
    return quote


def to_provider(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _NOT_SENT}


def to_client(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _NOT_RETURNED}


def response_head(status: int, headers: dict[str, str], *, closes: bool) -> str:
    fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    closing = "connection: close\r\n" if closes else ""
    return f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n{fields}{closing}\r\n"
