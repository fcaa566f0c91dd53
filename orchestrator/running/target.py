"""The model that a request goes to, and the sizes that follow from its card and its agent."""

from dataclasses import dataclass
from typing import Any

from actors.budget.admission import MIN_OUTPUT_TOKENS
from actors.errors import NoVerifiedCard, UsageError
from actors.metering.projection import Terms
from actors.ports import Provider
from orchestrator.agent import DEFAULT_OUTPUT_TOKENS, Agent, Model
from orchestrator.providers.own_headers import OwnHeaders
from orchestrator.providers.pool import Providers
from orchestrator.running.adapters import Adapters

ASSUMED_WINDOW_TOKENS = 128_000


@dataclass(frozen=True, slots=True)
class Target:
    """A model as it stands now: its card's terms, or why it has none, and the sizes that follow."""

    model: Model
    provider: Provider
    terms: Terms | None
    why_no_card: str
    window_tokens: int
    max_output_tokens: int


def window_of(agent: Agent[Any, Any], terms: Terms | None) -> int:
    windows = (agent.context_window, terms.window_tokens if terms else None)
    return min(filter(None, windows), default=ASSUMED_WINDOW_TOKENS)


def output_cap_of(agent: Agent[Any, Any], terms: Terms | None) -> int:
    cap = agent.max_output_tokens or min(DEFAULT_OUTPUT_TOKENS, max(MIN_OUTPUT_TOKENS, window_of(agent, terms) // 4))
    return min(cap, terms.output_limit_tokens) if terms else cap


def connect(adapters: Adapters, model: Model) -> Provider:
    """Get a model's provider, opening nothing. Raises `UsageError` for a bad name, setting or endpoint, or no key."""
    pool = adapters.providers
    if model.api_key is None and not model.headers:
        return pool.connect(model.name, model.base_url, model.settings)
    if not isinstance(pool, Providers):
        raise UsageError(
            f"{model.name} has api_key= or headers=, which your own providers= adapter would not be given. "
            "Leave them out, and let the adapter supply them."
        )
    return pool.connect_with(
        model.name, model.base_url, model.settings, OwnHeaders.of(model.headers), has_key=model.api_key is not None
    )


def find_target(adapters: Adapters, agent: Agent[Any, Any], model: Model) -> Target:
    provider = connect(adapters, model)
    terms, why_no_card = None, ""
    try:
        terms = adapters.pricing.terms(provider.route, adapters.clock.now_ms())
    except NoVerifiedCard as error:
        why_no_card = str(error)
    return Target(model, provider, terms, why_no_card, window_of(agent, terms), output_cap_of(agent, terms))


def input_room(window_tokens: int, max_output_tokens: int, terms: Terms | None) -> int:
    """The window less what is set aside for the reply, or the model's limit on input if that is lower."""
    room = window_tokens - min(max_output_tokens, window_tokens // 4)
    return min(room, terms.input_limit_tokens or room) if terms else room


def pressure_tokens(agent: Agent[Any, Any], target: Target) -> int:
    """The estimate above which the agent compacts."""
    return int(
        input_room(target.window_tokens, target.max_output_tokens, target.terms) * (agent.compaction.pressure or 1)
    )
