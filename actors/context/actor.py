"""The context actor. It awaits neither disk nor provider, and owns the encoded form of every live history."""

from dataclasses import dataclass

from actors.context.assembly import Assembled, Assembler, Preamble
from actors.context.estimate import Estimate, calibrate
from actors.context.history import History
from actors.messages import Reply
from actors.ports import Provider
from actors.runtime import Responder


@dataclass(frozen=True, slots=True)
class Assemble:
    """With `compact_above_tokens`, a larger estimate is answered with `UnderPressure` instead of a request."""

    provider: Provider
    preamble: Preamble
    history: History
    shared: History | None
    last_metered: Reply | None
    cache: bool
    compact_above_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Ready:
    request: Assembled
    estimate: Estimate


@dataclass(frozen=True, slots=True)
class UnderPressure:
    estimate: Estimate


ContextActor = Responder[Assemble, Ready | UnderPressure]


def context_actor() -> ContextActor:
    assemblers: dict[Provider, Assembler] = {}

    def respond(ask: Assemble) -> Ready | UnderPressure:
        estimate = calibrate(ask.preamble.guess + ask.history.guess, ask.last_metered)
        if ask.compact_above_tokens is not None and estimate.tokens > ask.compact_above_tokens:
            return UnderPressure(estimate)
        if ask.provider not in assemblers:
            assemblers[ask.provider] = Assembler(ask.provider)
        return Ready(
            assemblers[ask.provider].assemble(ask.preamble, ask.history, ask.shared, cache=ask.cache), estimate
        )

    return Responder(respond)
