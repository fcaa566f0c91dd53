"""An agent: a model, what it is told, what it may do, and its limits. It holds no state."""

import inspect
import math
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from types import UnionType
from typing import Any, Generic
from weakref import WeakKeyDictionary

from actors.errors import UsageError
from actors.ports import Source
from orchestrator.home import PathArg
from orchestrator.hooks import check_hooks
from orchestrator.providers.credentials import checked_key
from orchestrator.providers.models import EXAMPLE
from orchestrator.providers.own_headers import OwnHeaders
from orchestrator.result import Output
from orchestrator.settings import ModelSettings
from orchestrator.tools.tool import Deps, RunContext, Tool, Toolset
from orchestrator.waits import check_seconds
from orchestrator.web_search import WebSearch
from orchestrator.workspace.workspace import Workspace

DEFAULT_OUTPUT_TOKENS = 8_192
DEFAULT_TURNS = 200
_MAX_COUNT = 10**12

# Beside a recursive type, mypy keeps a mixed list of tools as a union, and so can still infer their deps.
_Returned = Awaitable["_Returned"] | object
ApiKey = str | Callable[[], str | Awaitable[str]] | Callable[[RunContext[Any]], str | Awaitable[str]]


@dataclass(frozen=True, slots=True)
class Model:
    """A fallback or compaction model with an endpoint, a key or settings of its own."""

    name: str
    _: KW_ONLY
    base_url: str | None = None
    api_key: ApiKey | None = field(default=None, repr=False)
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    settings: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        _check_credentials(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """How an agent tries a failed request again.

    Transient failures are tried again until `attempts` are made or the waits would pass `max_seconds`.
    `Retry(attempts=None, max_seconds=3600)` waits out an hour's outage.
    """

    attempts: int | None = 4
    max_seconds: float = 120
    first_delay_seconds: float = 0.5
    max_delay_seconds: float = 30

    def __post_init__(self) -> None:
        check_count("attempts", self.attempts)
        for name in ("max_seconds", "first_delay_seconds", "max_delay_seconds"):
            _check_seconds(name, getattr(self, name))


@dataclass(frozen=True, slots=True, kw_only=True)
class Compaction:
    """The settings for summarising an agent's history.

    Compact when the estimate passes `pressure` of the window's room for input. None compacts only on demand.
    """

    pressure: float | None = 0.8
    model: str | Model | None = None

    def __post_init__(self) -> None:
        if self.pressure is not None and not (isinstance(self.pressure, int | float) and 0 < self.pressure <= 1):
            raise UsageError(f"pressure must be above 0 and at most 1, such as 0.8. Got {self.pressure!r}.")


@dataclass(frozen=True, eq=False)
class Agent(Generic[Deps, Output]):
    """A model, what it is told, the tools that it may use, and its limits.

    `max_turns`, `max_tokens` and `max_seconds` limit each run. `context_window` is for a model with no card. With
    `wrap_up`, a tool loop that is about to spend its session's own `max_usd` is asked to answer with what it has.
    """

    model: str
    _: KW_ONLY
    instructions: str | Callable[[RunContext[Deps]], str | Awaitable[str]] = ""
    tools: Sequence[Tool[Deps] | Toolset | WebSearch | Callable[..., _Returned]] = ()
    output: type[Output] | Mapping[str, Any] | None = None
    workspace: Workspace | PathArg | None = None
    sources: Sequence[Source] = ()
    base_url: str | None = None
    api_key: ApiKey | None = field(default=None, repr=False)
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    settings: ModelSettings = field(default_factory=ModelSettings)
    max_output_tokens: int | None = None
    max_turns: int | None = DEFAULT_TURNS
    max_tokens: int | None = None
    max_seconds: float | None = None
    wrap_up: bool = False
    approval_seconds: float | None = None  # How long a person has to decide on a call, unless its tool says.
    retry: Retry = field(default_factory=Retry)
    fallback: str | Model | Sequence[str | Model] = ()
    compaction: Compaction = field(default_factory=Compaction)
    context_window: int | None = None
    hooks: Sequence[object] = ()
    name: str | None = None
    description: str = ""  # What a lead's model is told of it, as a specialist of `delegate(agents=)`.
    recipe: object = field(default=None, repr=False)  # The `Recipe` that it was built from, if any.
    # The model that its key and headers were given for. `dataclasses.replace` carries this along with them.
    keyed: Model | None = field(default=None, repr=False)
    # For a specialist: the tools and sources of its lead's team, whose files its workspace must protect too.
    beside: tuple[object, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):
                raise UsageError(f"An agent's {name} must be {wanted}, not {type(value).__name__}.")
        _check_instructions(self.instructions)
        check_hooks(self.hooks)
        if not all(isinstance(model, str | Model) for model in self._fallbacks):
            raise UsageError("Each of an agent's fallbacks must be a model's name or a Model.")
        if not all(hasattr(source, "load") for source in self.sources):
            raise UsageError("Each of an agent's sources must be a source, such as Memory(), with a `load` method.")
        for name in ("max_output_tokens", "max_turns", "max_tokens", "context_window"):
            check_count(name, getattr(self, name))
        if self.max_seconds is not None:
            _check_seconds("max_seconds", self.max_seconds)
        if self.approval_seconds is not None:
            check_seconds("approval_seconds", self.approval_seconds)
        if isinstance(self.workspace, str | os.PathLike):
            object.__setattr__(self, "workspace", Workspace(self.workspace))
        if self.api_key is not None or self.headers is not None or self.keyed:
            self._bind_credentials()

    def _bind_credentials(self) -> None:
        _check_credentials(self)
        if (old := self.keyed) and not same_provider(old.name, self.model):
            has_old_key = self.api_key is not None and self.api_key == old.api_key
            if has_old_key or (self.headers is old.headers and OwnHeaders.of(self.headers).secrets):
                raise UsageError(
                    f"This agent's api_key or secret headers are for {old.name}, and must not go to {self.model}. "
                    "Give api_key= and headers= anew, or as None."
                )
        object.__setattr__(self, "keyed", Model(self.model, api_key=self.api_key, headers=self.headers))

    @cached_property
    def models(self) -> tuple[Model, ...]:
        """The model, then its fallbacks."""
        own = Model(
            self.model, base_url=self.base_url, api_key=self.api_key, headers=self.headers, settings=self.settings
        )
        return (own, *map(self.related, self._fallbacks))

    @property
    def has_own_key(self) -> bool:
        return self.api_key is not None or OwnHeaders.of(self.headers).has_key

    @cached_property
    def secrets(self) -> list[str]:
        """The keys and secret headers that its models were given as text."""
        models = [*self.models, *([self.related(self.compaction.model)] if self.compaction.model else [])]
        keys = [each.api_key for each in models if isinstance(each.api_key, str)]
        return [*keys, *(value for each in models for value in OwnHeaders.of(each.headers).secrets)]

    @property
    def _fallbacks(self) -> Sequence[str | Model]:
        return [self.fallback] if isinstance(self.fallback, str | Model) else self.fallback

    @cached_property
    def web_search(self) -> WebSearch | None:
        searches = [each for each in self.tools if isinstance(each, WebSearch)]
        if len(searches) > 1:
            raise UsageError("The agent has more than one WebSearch. Keep one.")
        return next(iter(searches), None)

    @cached_property
    def cache(self) -> WeakKeyDictionary[Any, Any]:
        """What each orchestrator has worked out for this agent.

        It is kept here because a tool may refer to its agent, so an orchestrator that held it would never free either.
        """
        return WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache"}

    def related(self, model: str | Model) -> Model:
        """Resolve another model for this agent. A bare name of the agent's provider uses the agent's endpoint, and a
        model at that endpoint gets the agent's key."""
        if not isinstance(model, Model):
            own, base_url = self.settings, self.base_url if same_provider(model, self.model) else None
            settings = ModelSettings(timeout_seconds=own.timeout_seconds, silence_seconds=own.silence_seconds)
            model = Model(model, base_url=base_url, settings=settings)
        if not (self.keyed and same_provider(model.name, self.model) and model.base_url == self.base_url):
            return model
        api_key = self.api_key if model.api_key is None else model.api_key
        return replace(model, api_key=api_key, headers=self.headers if model.headers is None else model.headers)

    def model_fields(self, model: str | Model) -> dict[str, Any]:
        """What `dataclasses.replace` must change to put this agent on another model, so that no key goes astray."""
        to = self.related(model)
        own = {"model": to.name, "base_url": to.base_url, "api_key": to.api_key, "headers": to.headers, "keyed": None}
        if not self.keyed:
            return own
        # Its other models keep the keys that they had from it.
        summariser = self.compaction.model and self.related(self.compaction.model)
        return own | {"fallback": self.models[1:], "compaction": replace(self.compaction, model=summariser)}


_KINDS: dict[str, tuple[type | UnionType, str]] = {
    "model": (str, f"a name, such as '{EXAMPLE}'"),
    "description": (str, "a string"),
    "tools": (Sequence, "a list"),
    "sources": (Sequence, "a list"),
    "base_url": (str | None, "a string"),
    "wrap_up": (bool, "True or False"),
    "settings": (ModelSettings, "a ModelSettings, such as ModelSettings(temperature=0)"),
    "retry": (Retry, "a Retry, such as Retry(attempts=1) for no retries"),
    "fallback": (Sequence | Model, "a model's name, a Model or a list of them"),
    "compaction": (Compaction, "a Compaction, such as Compaction(pressure=None) for none"),
}


def same_provider(model: str, other: str) -> bool:
    return model.partition(":")[0].strip().lower() == other.partition(":")[0].strip().lower()


def takes_context(function: Callable[..., object]) -> bool:
    """Whether a key's function needs an argument. Raises `UsageError` if the context alone won't do."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return False
    for arguments in ((), (None,)):
        with suppress(TypeError):
            signature.bind(*arguments)
            return bool(arguments)
    raise UsageError("A function for api_key must take no argument, or one: the RunContext.")


def _check_credentials(holder: Agent[Any, Any] | Model) -> None:
    key: object = holder.api_key
    if isinstance(key, str):
        object.__setattr__(holder, "api_key", checked_key(key, "api_key"))
    elif callable(key):
        takes_context(key)
    elif key is not None:
        raise UsageError(f"api_key must be text, or a function that returns it, not {type(key).__name__}.")
    if holder.headers is not None:
        object.__setattr__(holder, "headers", OwnHeaders.of(holder.headers))


def check_agent(agent: object) -> None:
    if not isinstance(agent, Agent):
        raise UsageError(f"Expected an Agent, such as Agent('{EXAMPLE}'). Got {type(agent).__name__}.")


def label(agent: Agent[Any, Any]) -> str:
    """The agent's name as lists and spans show it."""
    return "".join(filter(str.isprintable, (agent.name or agent.model)[:200]))


def check_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value <= 0):
        raise UsageError(f"{name} must be a whole number above zero. Got {value!r}.")
    if isinstance(value, int) and value > _MAX_COUNT:
        raise UsageError(f"{name} can be at most {_MAX_COUNT:,}. Give a lower number, or leave it out.")


def _check_instructions(instructions: Any) -> None:
    if isinstance(instructions, str):
        return
    try:
        inspect.signature(instructions).bind(None)
    except (TypeError, ValueError):
        raise UsageError(
            "An agent's instructions must be a string, or a function of one argument, the RunContext. "
            f"Got {type(instructions).__name__}."
        ) from None


def _check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"{name} must be a number of seconds above zero. Got {value!r}.")
