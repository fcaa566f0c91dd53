"""What all encoders share: the body's three parts, whose reasoning may be echoed, and calls made fit to resend."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import orjson

from actors.errors import UsageError
from actors.messages import Document, File, Message, Part, Prompt, Reply, ToolCall, ToolResult, ToolResults, ToolSpec
from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.credentials import bearer_header
from orchestrator.providers.encoders import alternation, repeated_ids
from orchestrator.providers.encoders.native_output import COMPLAINT as SCHEMA_COMPLAINT
from orchestrator.providers.encoders.native_output import native_output
from orchestrator.providers.encoders.schemas import acceptable
from orchestrator.providers.encoders.tiers import standard_name, standard_tier
from orchestrator.providers.presets import STANDARD_TIERS
from orchestrator.providers.routes import is_makers_own, is_openrouter
from orchestrator.providers.wire_json import Json, dump, is_object, present
from orchestrator.settings import ModelSettings

CACHE_MARKER = {"type": "ephemeral"}
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class Counting(NamedTuple):
    """A protocol's counting endpoint: its path, the fields of a request that it takes, and where it puts the count.

    `makers_header` is the name and the beginning of a header that the provider's own answers have.
    """

    path: str
    fields: tuple[str, ...]
    answer_field: str
    makers_header: tuple[str, str]


class Encoder(ABC):
    """The writer of one route's requests.

    A body is head + messages + tail. Only the tail depends on the output cap, so the rest is byte-stable.

    An output's schema goes in the tail, where a correction can drop it. The bound on a request counts the head's bytes,
    so `head` gives the schema too, on a first line that `body` takes off.
    """

    path: str
    counting: Counting | None = None
    _messages_field: str
    _text_type = "text"
    _renames_repeated_ids = False
    _limits_searches = False

    def __init__(self, route: Route, settings: ModelSettings) -> None:
        self.route = route
        self.origin = f"{route.name}@{route.endpoint}"
        self._settings = _without_idle_summary(route.model, _with_least_thinking(route.model, settings))
        self._alternates = not (is_makers_own(route) or models.is_of(models.TAKES_ANY_ORDER_OF_ROLES, route.model))
        self._output = native_output(route, settings)
        if settings.web_search:
            self._check_search()

    def headers(self, key: str) -> dict[str, str]:
        return bearer_header(key)

    def head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> bytes:
        system, cache = system if system.strip() else "", cache and self._settings.cache
        try:
            tools = [replace(tool, parameters=acceptable(tool.parameters)) for tool in tools]
            fields = dump(self._head(system, tools, cache))
        except (TypeError, RecursionError) as error:
            raise UsageError(f"A tool's schema is not plain JSON ({error}). Change its parameters.") from None
        head = b'%b%b"%b":[' % (fields[:-1], b"" if fields == b"{}" else b",", self._messages_field.encode())
        if (output := self._output) and (output.goes_with_tools or not has_tools(fields)):
            head = b"%b\n%b" % (output.schema, head)
        return b"%b%b," % (head, dump(first)) if system and (first := self._system_message(system, cache)) else head

    def message(self, message: Message, breakpoint: bool) -> bytes:
        if isinstance(message, Prompt):
            parts = said(message.parts)
            values = self._prompt(parts) if parts else []
        elif isinstance(message, Reply):
            native = self._native(message)
            values = self._reply(_with_sources(message) if native is None and message.citations else message, native)
        else:
            values = self._results(message) if message.results else []
        if values and breakpoint and self._settings.cache:
            self._mark(values[-1])
        return dump(values)[1:-1]

    def body(self, head: bytes, messages: Sequence[bytes], max_output_tokens: int) -> bytes:
        if self._alternates and len(messages) > 1:
            messages = alternation.alternating(messages, self._bridge, self._text_type)
        if self._renames_repeated_ids:
            messages = list(repeated_ids.with_distinct_ids(messages))
        tail = self._tail(max_output_tokens)
        if self._settings.output_schema:
            schema, _, head = head.rpartition(b"\n")  # Compact JSON has no line break.
            if schema and self._output:
                self._add_schema(tail, orjson.Fragment(schema))
        head = head if messages else head.removesuffix(b",")
        return b"".join((head, b",".join(messages), b"],", dump(tail)[1:]))

    def sends_schema(self, head: bytes) -> bool:
        return self._output is not None and b"\n" in head

    def to_count(self, body: Json) -> Json:
        """The body for the counting endpoint, from that of the request itself."""
        assert self.counting
        return {name: body[name] for name in self.counting.fields if name in body}

    def corrected(self, complaint: str) -> "Encoder | None":
        """An encoder whose requests avoid what the server has just refused, if there is one."""
        corrected: Encoder = copy.copy(self)
        if not self._renames_repeated_ids and repeated_ids.COMPLAINT.search(complaint):
            corrected._renames_repeated_ids = True
        elif not self._alternates and alternation.COMPLAINT.search(complaint):
            corrected._alternates = True
        else:
            return self._without_schema(complaint)
        return corrected

    def _without_schema(self, complaint: str) -> "Encoder | None":
        if not (self._output and SCHEMA_COMPLAINT.search(complaint)):
            return None
        corrected: Encoder = copy.copy(self)
        corrected._output = None
        return corrected

    @cached_property
    def _bridge(self) -> bytes:
        return self.message(Reply("OK"), False)

    @abstractmethod
    def _head(self, system: str, tools: Sequence[ToolSpec], cache: bool) -> Json: ...

    @abstractmethod
    def _prompt(self, parts: Sequence[Part]) -> list[Json]: ...

    @abstractmethod
    def _reply(self, reply: Reply, native: Any) -> list[Json]: ...

    @abstractmethod
    def _results(self, results: ToolResults) -> list[Json]: ...

    @abstractmethod
    def _tail(self, max_output_tokens: int) -> Json: ...

    @abstractmethod
    def _add_schema(self, tail: Json, schema: orjson.Fragment) -> None: ...

    def _json_schema(self, schema: orjson.Fragment) -> Json:
        """Wrap the output's schema in the form that both of OpenAI's protocols take."""
        return present(name="output", schema=schema, strict=True if self._output and self._output.is_strict else None)

    def _native(self, reply: Reply) -> Any:
        """The reply as its provider wrote it, if this request may have that. Searches need their tool beside them."""
        if not (reply.native and reply.origin == self.origin):
            return None
        native = orjson.loads(reply.native)
        has_own_tools = self._settings.web_search or self._settings.provider_tools
        return native if has_own_tools or not self._has_searches(native) else None

    def _has_searches(self, native: Any) -> bool:
        return False

    def _check_search(self) -> None:
        route = self.route
        if route.provider == "bedrock":
            why = "Bedrock doesn't offer it"
        elif not self._limits_searches or is_openrouter(route):
            why = "its requests can't limit the number of searches"
        elif any(str(tool.get("type")).startswith("web_search") for tool in self._settings.provider_tools):
            self._refuse("both WebSearch and a web search in provider_tools", "Leave one out.")
        else:
            return
        is_openais = route.provider == "openai-chat" and models.is_of(models.OPENAIS_OWN, route.model)
        other = f"openai:{route.model}" if is_openais else f"{models.EXAMPLE} or {models.CURRENT['openai']}"
        self._refuse(f"WebSearch: {why}", f"Use {other}, or give the agent a search tool of your own.")

    def _system_message(self, system: str, cache: bool) -> Json | None:
        """The system prompt as a first message, where it is not a field of the head."""
        return None

    def _cache_key(self, system: str, tools: list[Json], cache: bool) -> str | None:
        """The prompt cache's key. Requests with the same head share it, so that forks and a job's items read one
        cache."""
        if not (cache and models.is_of(models.CACHES_BY_KEY, self.route.model)):
            return None
        return hashlib.sha256(dump([system, tools])).hexdigest()[:32]

    def _system_part(self, system: str, cache: bool) -> str | list[Json]:
        """The system prompt, with a cache breakpoint. OpenAI's own follows the last message, where no other
        conversation hits."""
        if not (cache and is_makers_own(self.route) and models.is_of(models.CACHES_BY_KEY, self.route.model)):
            return system
        return [{"type": self._text_type, "text": system, "prompt_cache_breakpoint": {"mode": "explicit"}}]

    def _mark(self, value: Json) -> None:
        """Put a cache breakpoint at the end of a message, in a protocol that has them."""
        return

    def _tier(self) -> str | None:
        """The tier to ask for."""
        tier = self._settings.service_tier
        if tier is None:
            return standard_tier(self.route)
        return standard_name(self.route) if tier in STANDARD_TIERS and tier != "auto" else tier

    def _refuse(self, setting: str, advice: str) -> NoReturn:
        raise UsageError(f"{self.route.name} can't take {setting}. {advice}")


def _with_least_thinking(model: str, settings: ModelSettings) -> ModelSettings:
    """Turn a setting of no thinking into the least that the model accepts, if the model always thinks."""
    effort = None if settings.reasoning_effort == "none" else settings.reasoning_effort
    wants_none = settings.reasoning_effort == "none" or settings.thinking_tokens == 0
    if not wants_none or (least := models.least_thinking(model)) is None:
        return settings
    without = replace(settings, reasoning_effort=effort, thinking_tokens=None)
    return without if effort else replace(without, **least)


def _without_idle_summary(model: str, settings: ModelSettings) -> ModelSettings:
    """Drop the setting for a reasoning summary unless the model will think."""
    if not settings.reasoning_summary:
        return settings
    is_off = settings.reasoning_effort == "none" or settings.thinking_tokens == 0
    is_told = settings.thinking_tokens or (settings.reasoning_effort and not models.is_of(models.CLAUDE, model))
    thinks = not is_off and (is_told or not models.is_of(models.THINKS_ONLY_IF_TOLD, model))
    return settings if thinks else replace(settings, reasoning_summary=False)


def _with_sources(reply: Reply) -> Reply:
    """Append the cited URLs, which a reply would lose without its provider's own blocks. JSON is left as it is."""
    urls = dict.fromkeys(citation.url for citation in reply.citations if citation.url not in reply.text)
    if not urls or reply.text.lstrip().startswith(("{", "[", "```")):
        return reply
    return replace(reply, text="\n".join((reply.text, "", "Sources:", *urls)))


def said(parts: Sequence[Part]) -> list[Part]:
    """The parts without blank texts, which providers refuse."""
    return [part for part in parts if not isinstance(part, str) or (part and not part.isspace())]


def result_parts(result: ToolResult) -> list[Part]:
    """The parts of a result that has files. No protocol has a flag for such a call that failed."""
    return said(("Error:", *result.parts) if result.is_error else result.parts)


def files_after(results: Sequence[ToolResult]) -> list[Part]:
    """The content of a user's message that follows results which can't hold their own files."""
    parts: list[Part] = []
    for result in results:
        if result.files:
            parts += [f"The call {result.call_id} to {valid_name(result.name)} returned this:", *result.files]
    return parts


def text_before_files(text: str) -> str:
    return f"{text}\n[The files follow in the next message.]".lstrip()


def pdf_name(document: Document) -> str:
    """A short name for a PDF, ending in .pdf. OpenAI reads the kind from the name, and Anthropic limits its length."""
    name = document.name.strip()[:200] or "document"
    return f"{name[:-4] if name.lower().endswith('.pdf') else name}.pdf"


def has_tools(head: bytes) -> bool:
    return b'"tools":[' in head  # Inside a string, the quotes would be escaped.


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
    """A call id that the provider accepts. It depends on the id alone, so that a call and its result still match."""
    return call_id if pattern.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:length]


def valid_name(name: str) -> str:
    """A tool name that the provider accepts. A model can call a tool by a name that would be refused in a history."""
    return _NOT_IN_A_NAME.sub("_", name)[:128] or "unnamed"


def valid_arguments(call: ToolCall) -> str:
    """A call's arguments as a JSON object. Servers parse past calls, so a malformed one would fail every later
    request."""
    return call.arguments if is_object(call.arguments) else dump({"malformed_arguments": call.arguments}).decode()


def result_text(result: ToolResult) -> str:
    """A tool result's text, with "Error:" before a failure's, for protocols that have no flag for a failed call."""
    return f"Error: {result.text}" if result.is_error and not result.text.startswith("Error") else result.text


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{file.base64}"


def thinking_budget(wanted: int, max_output_tokens: int) -> int:
    """The thinking budget within a cap. If the cap is too low for what is wanted, a quarter is kept for the answer."""
    return wanted if wanted < max_output_tokens else max_output_tokens * 3 // 4
