"""The context actor. It awaits neither disk nor provider, and alone touches the encoded form of every live history."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from actors.context.assembly import Assembled, Assembler, Preamble
from actors.context.estimate import Estimate, calibrate
from actors.context.history import History
from actors.messages import Reply
from actors.ports import Provider
from actors.runtime import Responder

# Each combination of a model's settings is a provider, and a server may make one for each request.
_MAX_PROVIDERS = 1_024


@dataclass(frozen=True, slots=True)
class Assemble:
    """A request to encode a history.

    With `compact_above_tokens`, a larger estimate is answered with `UnderPressure` instead of a request.
    """

    provider: Provider
    preamble: Preamble
    history: History
    shared: History | None
    last_metered: Reply | None
    cache: bool
    compact_above_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Ready:
    """The answer that has the encoded request."""

    request: Assembled
    estimate: Estimate


@dataclass(frozen=True, slots=True)
class UnderPressure:
    """The answer that the history must be compacted first."""

    estimate: Estimate


ContextActor = Responder[Assemble, Ready | UnderPressure]


def context_actor() -> ContextActor:
    assembler: Callable[..., Assembler] = lru_cache(_MAX_PROVIDERS)(Assembler)

    def respond(ask: Assemble) -> Ready | UnderPressure:
        estimate = calibrate(ask.preamble.guess + ask.history.guess, ask.last_metered)
        if ask.compact_above_tokens is not None and estimate.tokens > ask.compact_above_tokens:
            return UnderPressure(estimate)
        return Ready(assembler(ask.provider).assemble(ask.preamble, ask.history, ask.shared, cache=ask.cache), estimate)

    return Responder("Encoding the request", respond)
