"""Unsigned cards for a route, from what the operator gave and, for the rest, the price list."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.models import image_token_bound
from orchestrator.pricing.card import RATE_CLASSES, UNBILLED_STATUSES, Card, Rates, per_million
from orchestrator.pricing.keys import read_public_keys, signed_by
from orchestrator.pricing.model_names import same_model
from orchestrator.pricing.price_list import Listing, Period, find_listing
from orchestrator.pricing.rates_file import RATES_FILE, RatesSource
from orchestrator.pricing.refusals import sign_command
from orchestrator.pricing.signing import CLOCK_SKEW_MS, DAY_MS, VALID_DAYS
from orchestrator.providers.routes import is_first_party, resolve_route

Given = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Draft:
    """One card, or one for each period between the list's price changes. `notes` are for whoever signs."""

    cards: tuple[Card, ...]
    notes: tuple[str, ...]


def draft_cards(route: Route, given: Given, at_ms: int) -> Draft:
    """`given` is what `orchestrator.pricing.given` read. A loose match or a missing price raises `UsageError`."""
    from_ms = given.get("valid_from", at_ms - CLOCK_SKEW_MS)
    until_ms = given.get("valid_until", max(from_ms, at_ms) + VALID_DAYS * DAY_MS)
    if until_ms <= max(from_ms, at_ms):
        raise UsageError("The card would end before it could be used. Give a later --valid-until.")
    listing = find_listing(resolve_route(given["prices_of"]) if "prices_of" in given else route)
    exact = listing if listing and listing.is_exact else None
    window = given.get("context_window", exact.context_window if exact else None)
    if "input" in given and "output" in given:
        base = Rates(0, given["input"], given["output"], *(given.get(name) for name in RATE_CLASSES[2:]))
        periods = [Period(from_ms, until_ms, tuple(map(per_million, (base, *given.get("tiers", ())))), varies=False)]
        prices_of, notes = "", _own_rates_notes(exact, periods[0])
    else:
        if exact is None:
            raise _no_exact_listing(route, given, listing)
        periods = _listed_periods(route, given, exact, from_ms, until_ms)
        prices_of, notes = exact.name, _listing_notes(route, exact, periods)
    if window is None:
        raise UsageError(
            f"The context window of {route.name} is not known. Add --context-window TOKENS: the most tokens that one "
            "request may hold. For a local server, that is the context size of one slot."
        )
    if route.provider == "openrouter" and route.model.startswith("~") and prices_of and not given.get("aliases"):
        raise UsageError(
            f"{route.name} stands for whichever model is newest, and a reply under that model's name would be "
            "unpriced. Use that model's own name, or add it with --alias NAME."
        )
    output_limit = min(window, (exact and exact.output_limit) or window)
    listed_aliases = [name for name in _served_names(route, exact) if not same_model(name, route.model)]
    cards = tuple(
        Card(
            route=route,
            version=1,
            valid_from_ms=period.from_ms,
            valid_until_ms=period.until_ms,
            rates=period.rates,
            context_window=window,
            output_limit=given.get("output_limit", output_limit),
            image_tokens=given.get("image_tokens", image_token_bound(given.get("prices_of", route.model))),
            aliases=tuple(dict.fromkeys((*given.get("aliases", ()), *listed_aliases))),
            covers=given.get("covers", ()),
            unbilled_statuses=given.get("unbilled_statuses", UNBILLED_STATUSES),
            write_off_lost=given.get("write_off_lost", False),
            prices_of="" if given.keys() & RATE_CLASSES else prices_of,
        )
        for period in periods
    )
    return Draft(cards, tuple(notes))


def _served_names(route: Route, listing: Listing | None) -> tuple[str, ...]:
    if listing is None:
        return ()
    # OpenRouter answers under a model's permanent name, which can be quite unlike the one that was asked for.
    return (*listing.model_ids, *(listing.spellings if route.provider == "openrouter" else ()))


def _own_rates(route: Route, listing: Listing | None) -> str:
    window = "" if listing and listing.is_exact and listing.context_window else " --context-window TOKENS"
    return (
        "Give your own rates, in dollars per million tokens (0 for a local model): "
        f"{sign_command(route)} --input USD --output USD{window}"
    )


def _no_exact_listing(route: Route, given: Given, nearest: Listing | None) -> UsageError:
    problem = f"The price list doesn't have {given.get('prices_of', route.name)}. Check its spelling."
    if len(missing := [name for name in ("input", "output") if name not in given]) == 1:
        problem = f"No {missing[0]} rate was given. {problem}"
    if nearest:
        problem += (
            f" The nearest is {nearest.name}, an inexact match; "
            f"if the prices are the same, add --prices-of {shlex.quote(nearest.name)}."
        )
    return UsageError(f"{problem} {_own_rates(route, nearest)}")


def _listed_periods(route: Route, given: Given, listing: Listing, from_ms: int, until_ms: int) -> list[Period]:
    try:
        periods = listing.periods(route.options, from_ms, until_ms)
    except UsageError as error:
        raise UsageError(f"{error} {_own_rates(route, listing)}") from None
    if "tiers" in given:
        raise UsageError("Tiers need your own base rates too. Add input and output.")
    if not (changes := {name: given[name] for name in RATE_CLASSES if name in given}):
        return periods
    if any(len(period.rates) > 1 for period in periods):
        raise UsageError(
            f"{listing.name} has long-context tiers, so one rate can't be changed alone. "
            "Give every rate and tier in a file, with --from FILE."
        )
    return [replace(period, rates=(per_million(replace(period.rates[0], **changes)),)) for period in periods]


def _own_rates_notes(listing: Listing | None, own: Period) -> list[str]:
    notes = ["The rates are your own."]
    base = own.rates[0]
    if base.cache_read is None and (base.input or base.output):
        notes.append("With no --cache-read rate, a reply that reports a cache read is unpriced and closes its ceiling.")
    with suppress(UsageError):
        listed = listing.periods((), own.from_ms, own.until_ms)[0].rates if listing else ()
        if len(listed) > len(own.rates):
            start = listed[-1].above_input_tokens
            notes.append(f"The list has dearer rates above {start:,} input tokens. Give tiers with --from FILE.")
    return notes


def _listing_notes(route: Route, listing: Listing, periods: list[Period]) -> list[str]:
    notes = [f"Matched {listing.name} in the genai-prices list."]
    if not is_first_party(route):
        notes.append(f"These are the provider's list prices. Check that {route.endpoint} charges the same.")
    if route.provider == "openrouter":
        notes.append("OpenRouter charges the price of the host that it picks, which may be above the listed one.")
    if len(periods) > 1:
        notes.append("The listed price changes on a set date, so each period has its own card.")
    if any(period.varies for period in periods):
        notes.append("The listed price varies by the hour or by the model that answers. The card takes the dearest.")
    return notes


def renew(home: Path, route: Route, given: Given) -> Given:
    """`given`, over the choices of the route's newest card. Rates that came from the list are drafted again."""
    cards = [signed for signed in RatesSource(home / RATES_FILE).read() if signed.card.route == route]
    if (
        not cards
        or cards[-1].status != "active"
        or not cards[-1].verifies(partial(signed_by, read_public_keys(home, {})))
    ):
        raise UsageError(f"{route.name} has no verified, unrevoked card to renew. Run: {sign_command(route)}")
    card = cards[-1].card
    names = ("context_window", "output_limit", "image_tokens", "aliases", "covers", "unbilled_statuses")
    kept = {name: getattr(card, name) for name in (*names, "write_off_lost")}
    if card.output_limit == card.context_window:
        del kept["output_limit"]
    if card.prices_of:
        kept["prices_of"] = card.prices_of
    elif "prices_of" not in given:
        kept |= {name: getattr(card.rates[0], name) for name in RATE_CLASSES} | {"tiers": card.rates[1:]}
    return {**{name: value for name, value in kept.items() if value is not None}, **given}
