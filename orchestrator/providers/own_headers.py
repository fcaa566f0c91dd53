"""The headers that an application adds to its requests, as for a company's proxy."""

import re
from collections.abc import Iterator, Mapping

from actors.errors import UsageError
from orchestrator.redaction import SECRET_NAME, may_be_a_word

# These describe one connection, or a body's form on it.
OF_ONE_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"}
    | {"content-length", "content-encoding"}
)
# With these, the provider would answer another call than the one that was bounded, or leave out its usage.
CHANGE_THE_CALL = ("x-http-method-override", "x-http-method", "x-method-override", "x-goog-fieldmask")
PICK_A_TIER = ("x-vertex-ai-llm-request-type", "x-vertex-ai-llm-shared-request-type")
KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key")

_MAX_BYTES = 32 * 1024
_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[ -~]*")
_OURS = OF_ONE_HOP.union(("host", "expect", "accept", "accept-encoding", "content-type", "anthropic-version"))
_CHANGE_THE_COST = frozenset(
    (*CHANGE_THE_CALL, *PICK_A_TIER, "anthropic-beta", "x-anthropic-beta", "openai-beta", "x-ms-spillover-deployment")
)
_BEDROCKS_PAID_OPTIONS = ("x-amzn-bedrock-service-tier", "x-amzn-bedrock-performance", "x-amzn-bedrock-guardrail")
_SIGNED_CLAIM = re.compile("jwt|assertion|signature")


class OwnHeaders(Mapping[str, str]):
    """An application's headers, checked and in lower case. They can't be changed, and their repr has no value."""

    __slots__ = ("_hash", "_values")

    def __init__(self, given: object) -> None:
        pairs = given.items() if isinstance(given, Mapping) else None
        if pairs is None or not all(isinstance(text, str) for pair in pairs for text in pair):
            raise UsageError('headers must map names to text, as in {"X-Team": "search"}.')
        self._values = dict(_checked(name, value) for name, value in pairs)
        if len(self._values) < len(pairs):
            raise UsageError("headers has one name twice, since letter case doesn't count. Keep one.")
        if sum(len(name) + len(value) for name, value in self._values.items()) > _MAX_BYTES:
            raise UsageError(f"headers can hold at most {_MAX_BYTES // 1024} KiB. Send less.")
        self._hash = hash(frozenset(self._values.items()))

    @classmethod
    def of(cls, given: object) -> "OwnHeaders":
        return given if isinstance(given, OwnHeaders) else NO_HEADERS if given is None else cls(given)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        return OwnHeaders, (self._values,)  # Another process has other hashes.

    def __repr__(self) -> str:
        return f"<headers: {', '.join(self)}>"

    @property
    def has_key(self) -> bool:
        """Whether one of them stands in for the provider's key."""
        return any(name in self._values for name in ("authorization", *KEY_HEADERS))

    @property
    def secrets(self) -> list[str]:
        """The values of those that are named like secrets, without words such as "Bearer" or a provider's name."""
        named = (value for name, value in self.items() if SECRET_NAME.search(name) or _SIGNED_CLAIM.search(name))
        parts = (part for value in named for part in re.split("[ ;,]", value))
        return [part for part in parts if not may_be_a_word(part)]


NO_HEADERS = OwnHeaders({})


def _checked(name: str, value: str) -> tuple[str, str]:
    """Check and normalise one header. No error repeats a value, or a name that may hold one."""
    name, value = name.strip().lower(), value.strip()
    if not _NAME.fullmatch(name):
        raise UsageError("A name in headers is empty, or has a space, a colon or a line break. Write it like X-Team.")
    if not _VALUE.fullmatch(value):
        raise UsageError(f"The header {name[:80]} holds a line break or a character that is not ASCII. Remove that.")
    if name in _OURS:
        raise UsageError(f"The header {name} belongs to the protocol, and is set for you. Leave it out.")
    if name == "proxy-authorization":
        raise UsageError("The header proxy-authorization would reach the provider. Put the login in HTTPS_PROXY.")
    if name in _CHANGE_THE_COST or name.startswith(_BEDROCKS_PAID_OPTIONS):
        raise UsageError(
            f"The header {name[:80]} can change what a request costs, which its card wouldn't show. Leave it out. "
            "For a tier, use ModelSettings(service_tier=...)."
        )
    return name, value
