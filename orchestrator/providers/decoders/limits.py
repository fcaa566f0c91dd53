"""How much one response may hold. Bytes alone don't bound memory: `{},` is 3 bytes on the wire and 72 once parsed."""

from typing import Any, TypeVar

from orchestrator.providers.wire_json import has_more_values, load

T = TypeVar("T")

MAX_EVENT_BYTES = 16 * 2**20
# A streamed token comes in up to some 500 bytes of framing, so no honest reply nears this sum.
BASE_RESPONSE_BYTES = 16 * 2**20
RESPONSE_BYTES_PER_TOKEN = 2048
# The base leaves room for Responses, which repeats every tool's schema in its first and last events.
BASE_VALUES = 200_000
VALUES_PER_TOKEN = 8
# Another program's request may ask for logprobs, which give each token 20 others, each with its bytes as a list.
PASSED_ON_EVENT_BYTES = 128 * 2**20
PASSED_ON_BYTES_PER_TOKEN = 16_384
PASSED_ON_VALUES_PER_TOKEN = 512


class Oversize(ValueError):
    """The response passed a limit."""


class Limits:
    """One number of JSON values limits each event, and also all that is kept from every event together."""

    __slots__ = ("_kept_values", "_max_bytes", "_max_values", "_read_bytes", "max_event_bytes")

    def __init__(self, max_output_tokens: int, *, is_passed_on: bool = False) -> None:
        self.max_event_bytes, bytes_per_token, values_per_token = (
            (PASSED_ON_EVENT_BYTES, PASSED_ON_BYTES_PER_TOKEN, PASSED_ON_VALUES_PER_TOKEN)
            if is_passed_on
            else (MAX_EVENT_BYTES, RESPONSE_BYTES_PER_TOKEN, VALUES_PER_TOKEN)
        )
        self._max_bytes = BASE_RESPONSE_BYTES + bytes_per_token * max_output_tokens
        self._max_values = BASE_VALUES + values_per_token * max_output_tokens
        self._read_bytes = self._kept_values = 0

    def read(self, chunk: bytes) -> None:
        self._read_bytes += len(chunk)
        if self._read_bytes > self._max_bytes:
            raise Oversize(f"it passed the limit of {self._max_bytes // 2**20} MiB without ending")

    def reread(self, pieces: list[str]) -> str:
        """Join text that is read once more. It counts again, so that repeats can't make the work grow by squares."""
        text = "".join(pieces)
        self._read_bytes += len(text) + len(pieces)
        self.read(b"")
        return text

    def parse(self, data: bytes) -> Any:
        if len(data) > self._max_values and has_more_values(data, self._max_values):
            raise self._too_many()
        return load(data)

    def keep(self, part: T) -> T:
        """Count a part of an event that will outlive the event."""
        values: list[object] = [part]
        for value in values:
            if type(value) is dict:
                values += value.values()
            elif type(value) is list:
                values += value
        self._add(len(values))
        return part

    def keep_text(self, text: str) -> str:
        """Count text that may be parsed later, as a call's arguments and a typed answer are."""
        self._add(text.count(",") + text.count("{") + text.count("["))
        return text

    def _add(self, values: int) -> None:
        self._kept_values += values
        if self._kept_values > self._max_values:
            raise self._too_many()

    def _too_many(self) -> Oversize:
        return Oversize(f"it passed the limit of {self._max_values:,} JSON values")
