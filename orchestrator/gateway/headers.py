"""Which headers cross the gateway, in each direction, and the head of a response."""

from http import HTTPStatus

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


def to_provider(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _NOT_SENT}


def to_client(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _NOT_RETURNED}


def response_head(status: int, headers: dict[str, str], *, closes: bool) -> str:
    fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    closing = "connection: close\r\n" if closes else ""
    return f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n{fields}{closing}\r\n"
