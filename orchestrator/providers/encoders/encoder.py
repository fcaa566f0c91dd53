"""What all encoders share: the body's three parts, whose reasoning may be echoed, and calls made fit to resend."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import orjson

from actors.errors import UsageError
from actors.messages import Image, Message, Prompt, Reply, ToolCall, ToolResult, ToolResults, ToolSpec
from actors.ports import Route
from orchestrator.providers.encoders import repeated_ids
from orchestrator.providers.encoders.schemas import acceptable
from orchestrator.providers.presets import STANDARD_TIERS
from orchestrator.providers.routes import is_first_party
from orchestrator.providers.wire_json import Json, dump, is_object
from orchestrator.settings import ModelSettings

_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class Encoder(ABC):
    """A body is head + messages + tail. Only the tail depends on the output cap, so the rest is byte-stable."""

    path: str
    _messages_field: str
    _renames_repeated_ids = False

    def __init__(self, route: Route, settings: ModelSettings) -> None:
        self.route = route
        self.origin = f"{route.name}@{route.endpoint}"
        self._settings = settings

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> bytes:
        try:
            tools = [replace(tool, parameters=acceptable(tool.parameters)) for tool in tools]
            fields = dump(self._head(system if system.strip() else "", tools, cache and self._settings.cache))
        except (TypeError, RecursionError) as error:
            raise UsageError(f"A tool's schema is not plain JSON ({error}). Change its parameters.") from None
        return b'%b%b"%b":[' % (fields[:-1], b"" if fields == b"{}" else b",", self._messages_field.encode())

    def message(self, message: Message, breakpoint: bool) -> bytes:
        if isinstance(message, Prompt):
            values = self._prompt(message) if message.images or message.text.strip() else []
        elif isinstance(message, Reply):
            is_own = message.native and message.origin == self.origin
            values = self._reply(message, orjson.loads(message.native) if is_own else None)
        else:
            values = self._results(message) if message.results else []
        if values and breakpoint and self._settings.cache:
            self._mark(values[-1])
        return dump(values)[1:-1]

    def body(self, head: bytes, messages: Sequence[bytes], max_output_tokens: int) -> bytes:
        if self._renames_repeated_ids:
            messages = list(repeated_ids.with_distinct_ids(messages))
        return b"".join((head, b",".join(messages), b"],", dump(self._tail(max_output_tokens))[1:]))

    def corrected(self, complaint: str) -> "Encoder | None":
        """An encoder whose requests avoid what the server has just refused, if there is one."""
        if self._renames_repeated_ids or not repeated_ids.COMPLAINT.search(complaint):
            return None
        corrected = copy.copy(self)
        corrected._renames_repeated_ids = True
        return corrected

    @abstractmethod
    def _head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> Json: ...

    @abstractmethod
    def _prompt(self, prompt: Prompt) -> list[Json]: ...

    @abstractmethod
    def _reply(self, reply: Reply, native: Any) -> list[Json]: ...

    @abstractmethod
    def _results(self, results: ToolResults) -> list[Json]: ...

    @abstractmethod
    def _tail(self, max_output_tokens: int) -> Json: ...

    def _mark(self, value: Json) -> None:
        """Put a cache breakpoint at the end of a message, in a protocol that has them."""
        return

    def _tier(self, standard: str) -> str | None:
        """The tier to ask for. Left unsaid on the provider's own host, an account's default could be a dearer one."""
        tier = self._settings.service_tier
        if tier is None:
            return standard if is_first_party(self.route) else None
        return standard if tier in STANDARD_TIERS and tier != "auto" else tier

    def _refuse(self, setting: str, advice: str) -> NoReturn:
        raise UsageError(f"{self.route.name} can't take {setting}. {advice}")


def with_calls(
    native: list[Json], calls: Sequence[ToolCall], is_call: Callable[[Json], bool], encode: Callable[[ToolCall], Json]
) -> Iterator[Json]:
    """A reply's own parts in order. They mark only where each call stood, and the reply's calls fill those places."""
    remaining = iter(calls)
    for part in native:
        if not is_call(part):
            yield part
        elif call := next(remaining, None):
            yield part | encode(call)
    yield from map(encode, remaining)


def valid_id(call_id: str, pattern: re.Pattern[str], length: int = 24) -> str:
    """Depends on the id alone, so that a call and its result still match."""
    return call_id if pattern.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:length]


def valid_name(name: str) -> str:
    """A model can call a tool by a name that its provider would refuse to read back."""
    return _NOT_IN_A_NAME.sub("_", name)[:128] or "unnamed"


def valid_arguments(call: ToolCall) -> str:
    """Servers parse the calls in a history, so one malformed call would fail every later request."""
    return call.arguments if is_object(call.arguments) else dump({"malformed_arguments": call.arguments}).decode()


def result_text(result: ToolResult) -> str:
    """For protocols that have no flag for a failed call."""
    return f"Error: {result.text}" if result.is_error and not result.text.startswith("Error") else result.text


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def thinking_budget(wanted: int, max_output_tokens: int) -> int:
    """Thinking counts against the cap. When the cap is too low for it, a quarter is kept for the answer."""
    return wanted if wanted < max_output_tokens else max_output_tokens * 3 // 4
