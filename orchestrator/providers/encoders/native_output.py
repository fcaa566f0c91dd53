"""Which routes can hold a model to an output's schema, and beside which tools."""

import re
from typing import NamedTuple

from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.encoders.dialects import dialect_of
from orchestrator.providers.encoders.grammars import Abilities, enforceable
from orchestrator.providers.routes import is_local, is_loopback, is_makers_own
from orchestrator.settings import ModelSettings

# A server names the field, or what it makes of it.
COMPLAINT = re.compile(
    r"schema|grammar|response[_ ]?format|output[_ ]?(config|format)|text\.format|structured.output|json mode"
    r"|response[_ ]?mime|guided|failed to parse input|(unknown|unrecognized) \w+\W+text\b",
    re.IGNORECASE,
)

_CLAUDE = Abilities(any_root=False, recursion=False, open_objects=False, ranges=False, most_optional=24, most_unions=16)
_STRICT = Abilities(any_root=False, open_objects=False, requires_all=True)
_STRICT_CLAUDE = _CLAUDE._replace(requires_all=True)  # Behind one of OpenAI's protocols.
_GEMINI = Abilities(recursion=False)  # It unrolls a cycle only a few times.
_OPEN_MODEL = Abilities()


class NativeOutput(NamedTuple):
    """The schema that a route's requests have, as JSON. `is_strict` is OpenAI's flag."""

    schema: bytes
    is_strict: bool
    goes_with_tools: bool


def native_output(route: Route, settings: ModelSettings) -> NativeOutput | None:
    """How the provider can enforce the output's schema, or None if only the prompt can ask for it."""
    # A forced call is no answer.
    if not (settings.output_schema and settings.native_output) or settings.tool_choice == "required":
        return None
    abilities, goes_with_tools = _abilities(route, settings)
    if abilities is None or (schema := enforceable(settings.output_schema, abilities)) is None:
        return None
    # Here a server of open models may stand behind a hosted model's name.
    is_doubtful = is_local(route) or (route.provider == "openai-chat" and is_loopback(route.endpoint))
    return NativeOutput(schema, abilities.requires_all, goes_with_tools and not is_doubtful)


def is_claude_or_gpt(route: Route) -> bool:
    """Whether the model is a hosted Claude or GPT. These read a schema first, as a part of the cached prefix."""
    return not is_local(route) and (models.is_of(models.CLAUDE, route.model) or _is_openais(route))


def _is_openais(route: Route) -> bool:
    return models.is_of(models.OPENAIS_OWN, re.sub(r"^([a-z]+\.)?openai[/.]", "", route.model))


def _abilities(route: Route, settings: ModelSettings) -> tuple[Abilities | None, bool]:
    """The schema features that the model supports, and whether it can call tools too. On a server of open models, the
    grammar prevents that."""
    model, dialect = route.model, dialect_of(route)
    if models.is_of(models.TAKES_NO_SCHEMA, model) or (route.protocol == "openai-chat" and not dialect.takes_schema):
        return None, False
    if models.is_of(models.CLAUDE, model):
        # Searches bring citations, which Claude can't put inside JSON.
        if settings.web_search or settings.provider_tools:
            return None, False
        return _CLAUDE if route.protocol == "anthropic" else _STRICT_CLAUDE, True
    if models.is_of(models.GEMINI, model):
        return _GEMINI, route.protocol == "gemini" and not models.is_of(models.BEFORE_GEMINI_3, model)
    if route.protocol in ("anthropic", "gemini"):
        return None, False
    if is_makers_own(route) or _is_openais(route):
        return _STRICT, True
    if dialect.name in ("openai", "openrouter", "mistral"):
        return _STRICT, False
    # A grammar that begins inside the thinking puts the answer there.
    may_think = settings.reasoning_effort != "none" and models.is_of(models.MAY_BEGIN_IN_THINKING, model)
    return None if may_think or models.is_of(models.WRITES_IN_CHANNELS, model) else _OPEN_MODEL, False
