"""What the clouds charge: which of the list's entries is a model's there, and what its region adds."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from actors.ports import Route
from orchestrator.pricing.model_names import same_model
from orchestrator.providers.clouds import azure, bedrock, vertex
from orchestrator.providers.models import SERVED_AS, is_of

_REGIONAL_PERCENT = 10
# No list has Azure's regional deployments. This is above the dearest premium known, US Government's 37.5%.
_UNKNOWN_DEPLOYMENT_PERCENT = 40
_AZURE_ZONE = re.compile(r"(?:azure:)?(global|us|eu|apac)/")
_SAME_EVERYWHERE_ON_VERTEX = r"^(claude-3|claude-4-|claude-(opus|sonnet)-4(-[01])?$|gemini-2)"
_BEDROCK_ID = re.compile(r"(?:(?P<scope>[a-z-]+)\.)?(?P<vendor>[a-z0-9-]+)\.(?P<name>[a-z].*?)(?:-v\d(?::\d)?|-\d:\d)?")
_LISTED_AWS_REGIONS = ("us-east-1", "us-east-2", "us-west-2")


class Found(NamedTuple):
    """An entry of the price list, and the name that finds exactly it. With no `is_exact`, the entry's names tell."""

    entry: Any
    exact_name: str
    is_exact: bool | None = None


def find_entry(route: Route, lists: Mapping[str, Any]) -> Found | None:
    """Find a cloud route's entry in the price list. `lists` are that list's providers, by id."""
    asked = route.model.lower()
    if route.provider == "bedrock":
        return _on_bedrock(asked.rpartition("/")[2], lists["aws"])
    asked = _AZURE_ZONE.sub("", asked, count=1) if route.provider == "azure" else asked
    # A cloud's own entries are few. For the rest it charges the maker's prices.
    order = ("azure", "openai", "anthropic") if route.provider == "azure" else ("google", "anthropic", "openai")
    if not (found := [(name, entry) for name in order if (entry := lists[name].find_model(asked))]):
        return None
    listed, entry = next((each for each in found if same_model(asked, each[1].id)), found[0])
    if route.provider == "vertex" and listed == "openai":  # No list has Vertex's prices for these.
        return Found(entry, f"openai:{entry.id}", is_exact=False)
    if route.provider == "vertex" and is_of(r"gemini-(1|2\.0)", asked):  # It charges more than the Gemini API.
        return None
    if entry.id in SERVED_AS and isinstance(entry.prices, list):  # Only the Gemini API has another model answer.
        entry = replace(entry, prices=entry.prices[0].prices)
    return Found(entry, f"{route.provider}:{entry.id}")


def has_listed_prices(route: Route) -> bool:
    """Whether the listed prices apply at a cloud's own host. On Bedrock, GovCloud has its own prices, and so has each
    region for open models."""
    if route.provider != "bedrock":
        return True
    region = bedrock.region_of(route) or ""
    is_uniform = is_of(r"claude|gpt-\d", route.model) and not re.search("gov|iso|^cn-|^eusc-", region)
    return is_uniform or region in _LISTED_AWS_REGIONS


def premium_percent(route: Route, listed_as: str, entry_id: str) -> int:
    """What the route adds to the prices of the entry that `listed_as` named. If nothing tells, the most that it may."""
    if route.provider == "bedrock":
        is_global, is_untold = is_of(r"(^|/)global\.", route.model), is_of(r"^arn:.*/[^.]*$", route.model)
        # The price list's regional entries for Bedrock already include the premium.
        is_listed = listed_as.startswith("bedrock:") and (is_untold or not entry_id.startswith("global."))
        return 0 if is_global or is_listed else _REGIONAL_PERCENT
    if route.provider == "vertex":
        return 0 if vertex.is_global(route) or is_of(_SAME_EVERYWHERE_ON_VERTEX, entry_id) else _REGIONAL_PERCENT
    zone = None if azure.is_for_government(route) else _zone(listed_as)
    if zone == "global":
        return 0
    if zone == "us" or "claude" in entry_id or (zone == "eu" and not is_of(r"gpt-[6-9]", entry_id)):
        return _REGIONAL_PERCENT
    return 20 if zone else _UNKNOWN_DEPLOYMENT_PERCENT


def usual_covers(route: Route, listed_as: str) -> tuple[str, ...]:
    """What a cloud may report that the drafted rates allow for. `listed_as` is empty for the operator's own rates."""
    # It is paid for in advance, so rates for tokens can only overstate it.
    covers = ["service_tier=provisioned_throughput"] if route.provider == "vertex" else []
    if route.provider == "azure" and route.protocol == "anthropic" and listed_as and _zone(listed_as) != "global":
        covers.append("inference_geo=us")
    return tuple(covers)


def azure_notes(route: Route, listed_as: str) -> list[str]:
    model = _AZURE_ZONE.sub("", listed_as, count=1).rpartition(":")[2]
    notes = [f"Check that the deployment {route.model} runs {model}. Its replies may not say."]
    if _zone(listed_as) is None and not azure.is_for_government(route):
        notes.append(
            "Azure's price depends on the deployment's type, which its endpoint doesn't tell, so this is the dearest. "
            f"For Global Standard, add --prices-of azure:global/{model}. For a data zone, write us/, eu/ or apac/."
        )
    return notes


def _zone(listed_as: str) -> str | None:
    return zone[1] if (zone := _AZURE_ZONE.match(listed_as.lower())) else None


def _on_bedrock(asked: str, listed: Any) -> Found | None:
    """The list spells out few of a model's ids. Only a `global.` profile has the global price."""
    if asked.startswith("us-gov."):
        return None
    wanted, entries = _BEDROCK_ID.fullmatch(asked), {}
    for entry in listed.models:
        parts = _BEDROCK_ID.fullmatch(entry.id)
        if wanted and parts and parts["vendor"] == wanted["vendor"] and same_model(parts["name"], wanted["name"]):
            entries[parts["scope"] == "global"] = entry
    exact = entries.get(asked.startswith("global.")) or entries.get(False)
    entry = exact or listed.find_model(asked)
    return Found(entry, f"bedrock:{entry.id.removeprefix('regional.')}", exact is not None) if entry else None
