"""The steps of a script: what the simulated provider does with each request."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Literal, Self, TypeAlias

import orjson

from actors.errors import OrchestratorError, UsageError
from actors.money import Dollars, parse_usd
from orchestrator.testing.received import ReceivedRequest

_WHAT_A_SCRIPT_IS = "A script is a list of steps, one step, or a function from the request to a step"


class ScriptError(OrchestratorError):
    """The error for a script that ran out, raised, or gave something that is not a step."""


class Call:
    """A call of one tool. For parallel calls, text beside them or a reply's options, use `Say(calls=[...])`."""

    def __init__(self, name: str, /, **arguments: object) -> None:
        _require(isinstance(name, str), "A Call takes the tool's name, such as Call('find_order', number=7)")
        self.name = name
        self.arguments_json = orjson.dumps(arguments).decode()

    @classmethod
    def raw(cls, name: str, arguments_json: str) -> Self:
        """A call whose arguments are sent as written, valid JSON or not."""
        call = cls(name)
        call.arguments_json = arguments_json
        return call

    def __repr__(self) -> str:
        return f"Call.raw({self.name!r}, {self.arguments_json!r})"


@dataclass(frozen=True, slots=True)
class Page:
    """A web page that a search finds. The model reads its `text` as input, and the reply cites it if `cited`."""

    url: str
    title: str = ""
    text: str = ""
    _: KW_ONLY
    cited: bool = True

    def __post_init__(self) -> None:
        texts = (self.url, self.title, self.text)
        _require(all(isinstance(text, str) for text in texts), "A page's url, title and text must be strings")


@dataclass(frozen=True, slots=True)
class Say:
    """A reply. Each token count that is given replaces the one counted from the content."""

    text: str = ""
    _: KW_ONLY
    calls: Sequence[Call] = ()
    reasoning: str = ""
    searches: Mapping[str, Sequence[Page]] = field(default_factory=dict)  # each query, and the pages that it finds
    before_search: str | None = None  # said before the searches; with none given, the provider runs one unasked
    pause: bool = False  # Anthropic's `pause_turn`: the last search is left for the next request

    input_tokens: int | None = None  # uncached
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None  # a part of the writes
    output_tokens: int | None = None
    reasoning_tokens: int | None = None  # a part of the output

    ignore_cap: bool = False
    drop_calls: bool = False  # the stop reason says that there are calls, and none comes
    omit_usage: bool = False  # billed all the same
    served_model: str | None = None
    service_tier: str | None = None
    cost_usd: Dollars | None = None  # billed, and reported as OpenRouter does, whatever the prices are

    delay_seconds: float = 0  # before the response begins
    chunks: int = 3  # the text, the reasoning and each call's arguments come in at most this many pieces
    chunk_seconds: float = 0  # between pieces; with 0 the whole reply is one write
    gate: threading.Event | None = None  # holds the stream after its first text, or before its end, until set

    def __post_init__(self) -> None:
        texts = (self.text, self.reasoning, self.before_search or "")
        _require(all(isinstance(text, str) for text in texts), "A reply's text must be a string")
        is_list = isinstance(self.calls, Sequence) and all(isinstance(call, Call) for call in self.calls)
        _require(is_list, "calls must be a list, such as [Call('find_order', number=7)]")
        is_found = isinstance(self.searches, Mapping) and all(
            isinstance(query, str) and isinstance(pages, list | tuple) and all(isinstance(one, Page) for one in pages)
            for query, pages in self.searches.items()
        )
        _require(is_found, "searches must map queries to pages, such as {'tides': [Page('https://example.com')]}")
        try:
            parse_usd(self.cost_usd or 0, "cost_usd")
        except UsageError as error:
            raise ScriptError(str(error)) from None
        _check_amounts(self)


@dataclass(frozen=True, slots=True)
class Fault(Say):
    """A reply that breaks off before its stop reason and its usage.

    It does so `after` its output, after only the events that open a stream, or with nothing sent.
    """

    _: KW_ONLY
    after: Literal["nothing", "opening", "output"] = "output"

    def __post_init__(self) -> None:
        Say.__post_init__(self)
        _require(self.after in ("nothing", "opening", "output"), "after must be 'nothing', 'opening' or 'output'")


@dataclass(frozen=True, slots=True)
class Cut(Fault):
    """A reply that is billed in full, but whose connection drops."""


@dataclass(frozen=True, slots=True)
class Stall(Fault):
    """A reply that is billed in full, but goes silent until the client hangs up."""

    _: KW_ONLY
    keep_alive_seconds: float | None = None  # the protocol's keep-alive goes on coming, this often

    def __post_init__(self) -> None:
        Fault.__post_init__(self)
        _require(self.after != "nothing" or self.keep_alive_seconds is None, "Keep-alives need after='opening'")


@dataclass(frozen=True, slots=True)
class ServerError(Fault):
    """The protocol's own 500, once the model has run: as an HTTP error, or inside the stream if that has begun.

    It is billed in full, unless it comes before any output from Anthropic, Gemini or OpenRouter.
    """

    _: KW_ONLY
    after: Literal["nothing", "opening", "output"] = "nothing"


@dataclass(frozen=True, slots=True)
class Reject:
    """The protocol's own error reply. It is not billed."""

    status: int
    message: str = "The request was rejected."
    _: KW_ONLY
    code: str | None = None  # such as "insufficient_quota", in the protocols whose errors have one
    retry_after_seconds: float | None = None
    delay_seconds: float = 0
    in_stream: bool = False  # it comes under HTTP 200, after the events that open a stream

    def __post_init__(self) -> None:
        _require(self.status in range(400, 600), "A rejection's status must be from 400 to 599")
        _check_amounts(self)


class RateLimit(Reject):
    """A 429, with a Retry-After header if `retry_after_seconds` is given."""

    def __init__(self, retry_after_seconds: float | None = None) -> None:
        super().__init__(429, "Rate limit reached.", retry_after_seconds=retry_after_seconds)


Step: TypeAlias = str | Say | Call | Reject
Script: TypeAlias = Step | Sequence[Step] | Callable[[ReceivedRequest], Step | Awaitable[Step]]


def as_function(script: Script) -> Callable[[ReceivedRequest], Step | Awaitable[Step]]:
    if callable(script):
        return script
    if isinstance(script, Step):
        return lambda request: script
    _require(isinstance(script, Iterable) and not isinstance(script, Mapping), _WHAT_A_SCRIPT_IS)
    steps = [as_action(step) for step in script]
    remaining = iter(steps)

    def next_step(request: ReceivedRequest) -> Step:
        step = next(remaining, None)
        if step is None:
            raise ScriptError(
                f"The script ran out after {len(steps)} step(s), at a request with the prompt "
                f"{request.prompt[:80]!r}. Add a step, or pass one step or a function to answer every request."
            )
        return step

    return next_step


def as_action(step: object) -> Say | Reject:
    match step:
        case str():
            return Say(step)
        case Call():
            return Say(calls=[step])
        case Say() | Reject():
            return step
    raise ScriptError(f"{step!r} is not a step. Use a str, Say, Call, Cut, Stall, ServerError, RateLimit or Reject.")


def _check_amounts(step: Say | Reject) -> None:
    """Check a step's numbers now. Otherwise the server would fail in mid-reply, which a test would see as a cut
    stream."""
    for name in (one.name for one in fields(step)):
        if name.endswith(("_tokens", "_seconds")) and (value := getattr(step, name)) is not None:
            _require(isinstance(value, int | float) and value >= 0, f"{name} must be a number, zero or more")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ScriptError(f"{rule}.")
