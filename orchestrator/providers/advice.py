"""What to change when a provider refuses a request for its model or its settings."""

import re
from typing import NamedTuple

from actors.ports import Route
from orchestrator.providers import models
from orchestrator.settings import ModelSettings

TOOLS_NEED_NO_THINKING = re.compile(r"tools with reasoning_effort are not supported", re.IGNORECASE)
_SMALLEST_CAP_TOKENS = 256
_ON_A_CLOUD = {
    "bedrock": "Check the model's id, and that this region has it. Many are served only through an inference "
    "profile, whose id begins like global.anthropic. or us.anthropic.",
    "vertex": "Check the model's name, that it is enabled in this project, and that this location has it.",
    "azure": "After azure: comes the name of a deployment. Check that this resource has one of that name.",
}


class Asked(NamedTuple):
    """The request that was refused."""

    route: Route
    settings: ModelSettings
    max_output_tokens: int


def for_missing_model(protocol: str, asked: Asked | None, status: int) -> str:
    if asked and asked.route.provider in _ON_A_CLOUD:
        return _ON_A_CLOUD[asked.route.provider]
    advice = "Check the model's name. The model may have been retired"
    if asked and asked.route.provider == "ollama":
        advice = f"Check the model's name, or run `ollama pull {asked.route.model}`"
    elif asked and (current := models.current_model(asked.route.provider)) not in (None, asked.route.name):
        advice += f"; a current one is {current}"
    if status != 404:
        return f"{advice}."
    # The SDKs differ on whether a base URL has the API's version, and either slip gives a 404 too.
    rule = "usually ends in /v1" if protocol.startswith("openai") else "leaves out the API's version, such as /v1"
    return f"{advice}. If not, check the base URL, which for this provider {rule}."


def for_limit_per_minute(asked: Asked | None, limit: int, requested: int) -> str:
    """Advice on lowering the output cap to fit a rate limit, or "" if the input leaves no room for any reply."""
    if asked is None or (room := asked.max_output_tokens - (requested - limit)) < _SMALLEST_CAP_TOKENS:
        return ""
    return (
        f"The output cap of {asked.max_output_tokens:,} tokens counts against that limit. Set max_output_tokens "
        f"(--max-output-tokens) to {room} or less, or raise the account's limit."
    )


def for_setting(asked: Asked | None, said: str) -> str:
    """Advice on a setting that the provider refused, or "" unless the refusal names one that the request has."""
    if asked is None:
        return ""
    route, settings, said = asked.route, asked.settings, said.lower()
    if TOOLS_NEED_NO_THINKING.search(said):
        return f"Use openai:{route.model}, whose protocol takes tools and thinking together."
    if settings.tool_choice == "required" and re.search(r"tool[_ ]choice|forced tool", said):
        return 'This model refuses tool_choice="required". Leave it out, and ask for the tool in the prompt.'
    given = (name for name in ("temperature", "top_p", "stop") if getattr(settings, name) not in (None, ()))
    if refused := [name for name in given if re.search(rf"\b{name.replace('_', '_?')}\b", said)]:
        return f"Leave {' and '.join(refused)} out of this model's settings."
    if re.search("thinking|reasoning|effort", said):
        if settings.reasoning_effort == "none" or settings.thinking_tokens == 0:
            return (
                'This model may not let its thinking be turned off. Set reasoning_effort="low" instead, or no effort.'
            )
        if settings.thinking_tokens:
            return "Leave thinking_tokens out, and set reasoning_effort instead."
        if settings.reasoning_effort:
            return "Set reasoning_effort to a value that this model takes, or leave it out."
    if "prompt_cache" in said:
        return "Set cache=False in this model's settings."
    if re.search(r"max_?(completion_|output_?)?tokens", said) and str(asked.max_output_tokens) in said:
        return "Set max_output_tokens (--max-output-tokens) to a number that this model takes."
    return ""
