"""Decides when a run asks for its output's schema in the prompt, though the provider could enforce it."""

from dataclasses import replace

from actors.messages import Reply
from orchestrator.agent import Model
from orchestrator.providers.encoders.native_output import is_claude_or_gpt
from orchestrator.running.target import Target

# A shorter conversation costs a few cents at most to read anew.
LONG_CACHE_TOKENS = 10_000


def without_schema(model: Model) -> Model:
    return replace(model, settings=replace(model.settings, output_schema=None))


def cannot_risk_a_schema(target: Target) -> bool:
    """Whether a refusal would count as a lost request, as it does by default at Azure OpenAI."""
    return target.terms is not None and 400 not in target.terms.unbilled_statuses


def has_long_cache(target: Target, last: Reply) -> bool:
    """Whether a schema that the last request lacked would lose a cache that is worth more than native output."""
    settings, terms = target.model.settings, target.terms
    return (
        bool(settings.output_schema and settings.cache)
        and last.usage is not None
        and last.usage.all_input_tokens >= LONG_CACHE_TOKENS
        and (terms is None or terms.discounts_cache_reads)
        and is_claude_or_gpt(target.provider.route)
    )
