"""Unsigned cards for a route, from what the operator gave and, for the rest, the price list."""

import shlex
from dataclasses import dataclass, replace

from actors.budget.stored_ledger import DAY_MS
from actors.errors import UsageError
from actors.ports import Route
from orchestrator.pricing.card import RATE_CLASSES, Card, Rates, per_million, usual_unbilled_statuses, with_cache_read
from orchestrator.pricing.cloud_prices import azure_notes, usual_covers
from orchestrator.pricing.given import Given
from orchestrator.pricing.hosts import has_known_prices, surcharge_percent
from orchestrator.pricing.model_names import is_dearer_release, same_model
from orchestrator.pricing.own_rates import own_rates
from orchestrator.pricing.price_list import Listing, Period, find_listing
from orchestrator.pricing.refusals import sign_command
from orchestrator.pricing.signing import CLOCK_SKEW_MS, VALID_DAYS
from orchestrator.providers.models import EMBEDS, OPTION_SURCHARGES, image_token_bound, is_of
from orchestrator.providers.routes import is_clouds_own, is_loopback, split_model


@dataclass(frozen=True, slots=True)
class Draft:
    """One card, or one for each period between the list's price changes. `notes` are for whoever signs."""

    cards: tuple[Card, ...]
    notes: tuple[str, ...]


def draft_cards(route: Route, given: Given, at_ms: int, in_use: Card | None = None) -> Draft:
    """Draft a route's cards from what `pricing/given.py` read. A loose match or a missing price raises `UsageError`.

    Unless `given` says so, no error reply becomes free that is a loss under the card `in_use`.
    """
    from_ms = given.get("valid_from", at_ms - CLOCK_SKEW_MS)
    until_ms = given.get("valid_until", max(from_ms, at_ms) + VALID_DAYS * DAY_MS)
    if until_ms <= max(from_ms, at_ms):
        raise UsageError("The card would end before it could be used. Give a later --valid-until.")
    listing = find_listing(_named(given["prices_of"]) if "prices_of" in given else route)
    exact = listing if listing and listing.is_exact else None
    window = given.get("context_window", exact.context_window if exact else None)
    if "input" in given and exact is None and is_of(EMBEDS, route.model):
        given = {"output": 0, **given}
    if "input" in given and "output" in given:
        rates, notes = own_rates(given, exact, from_ms)
        periods, prices_of = [Period(from_ms, until_ms, rates, varies=False)], ""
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
    listed_aliases = [
        name
        for name in _served_names(route, exact)
        if not same_model(name, route.model) or (prices_of and is_dearer_release(name, route.model))
    ]
    usual = usual_unbilled_statuses(route)
    unbilled = tuple(status for status in usual if not in_use or status in in_use.unbilled_statuses)
    if "unbilled_statuses" not in given:
        notes += _status_notes(route, unbilled, usual)
    # Elsewhere a request can't limit its searches, and the listed fee may be for something else than each search.
    is_bings = route.provider == "azure" and route.protocol != "anthropic"  # The list has OpenAI's, which is lower.
    if route.protocol not in ("anthropic", "openai-responses") or route.provider == "openrouter" or is_bings:
        periods = [replace(period, search_fee=None) for period in periods]
    is_own = given.keys() & RATE_CLASSES or any(
        given.get("search_fee", each.search_fee) != each.search_fee for each in periods
    )
    cards = tuple(
        Card(
            route=route,
            version=1,
            valid_from_ms=period.from_ms,
            valid_until_ms=period.until_ms,
            rates=period.rates,
            context_window=window,
            output_limit=given.get("output_limit", output_limit),
            input_limit=given.get("input_limit"),
            image_tokens=given.get("image_tokens", image_token_bound(given.get("prices_of", route.model))),
            aliases=tuple(dict.fromkeys((*given.get("aliases", ()), *listed_aliases))),
            covers=given.get("covers", usual_covers(route, prices_of)),
            unbilled_statuses=given.get("unbilled_statuses", unbilled),
            write_off_lost=given.get("write_off_lost", False),
            prices_of="" if is_own else prices_of,
            search_fee=given.get("search_fee", period.search_fee),
            search_tokens=given.get("search_tokens"),
        )
        for period in periods
    )
    return Draft(cards, tuple(notes))


def _named(model: str) -> Route:
    """A model whose prices are wanted. It needs no endpoint, and so none of a cloud's variables."""
    provider, name = split_model(model)
    return Route(provider, "", "", name)


def _status_notes(route: Route, unbilled: tuple[int, ...], usual: tuple[int, ...]) -> list[str]:
    if unbilled != usual:
        return [
            "The card in use has fewer unbilled statuses than usual. Only --unbilled-statuses adds any; "
            f"the usual ones are {','.join(map(str, usual))}."
        ]
    if route.provider == "azure" and 400 not in usual:
        return ["Azure bills some 400s, as for a filtered or overlong prompt, so each 400 counts as a lost request."]
    if 500 in usual and is_loopback(route.endpoint):
        return [
            f"The provider bills no 500. If {route.endpoint} is a proxy that can answer 500 after the model has run, "
            "leave that out of --unbilled-statuses."
        ]
    return []


def _served_names(route: Route, listing: Listing | None) -> tuple[str, ...]:
    if listing is None:
        return ()
    # OpenRouter answers under a model's permanent name, which can be quite unlike the one that was asked for.
    # So does text-embedding-ada-002.
    return (*listing.model_ids, *(listing.spellings if route.provider == "openrouter" or listing.embeds else ()))


def _ask_for_rates(route: Route, listing: Listing | None) -> str:
    window = "" if listing and listing.is_exact and listing.context_window else " --context-window TOKENS"
    return (
        "Give your own rates, in dollars per million tokens (0 for a local model): "
        f"{sign_command(route)} --input USD{'' if is_of(EMBEDS, route.model) else ' --output USD'}{window}"
    )


def _no_exact_listing(route: Route, given: Given, nearest: Listing | None) -> UsageError:
    problem = f"The price list doesn't have {given.get('prices_of', route.name)}. Check its spelling."
    if len(missing := [name for name in ("input", "output") if name not in given]) == 1:
        problem = f"No {missing[0]} rate was given. {problem}"
    if route.provider == "azure":
        problem += " For a deployment with a name of its own, name its model: --prices-of azure:global/MODEL."
    elif route.model.startswith("arn:") and "prices_of" not in given:
        problem += " For an ARN, name the model behind it: --prices-of bedrock:ID."
    elif nearest:
        problem += (
            f" The nearest is {nearest.name}, an inexact match; "
            f"if the prices are the same, add --prices-of {shlex.quote(nearest.name)}."
        )
    return UsageError(f"{problem} {_ask_for_rates(route, nearest)}")


def _listed_periods(route: Route, given: Given, listing: Listing, from_ms: int, until_ms: int) -> list[Period]:
    try:
        periods = listing.periods(
            tuple(name for name in route.options if name not in OPTION_SURCHARGES), from_ms, until_ms
        )
    except UsageError as error:
        raise UsageError(f"{error} {_ask_for_rates(route, listing)}") from None
    if not ("prices_of" in given or is_loopback(route.endpoint) or has_known_prices(route)):
        usual = "another region" if is_clouds_own(route) else "the provider's own host"
        raise UsageError(
            f"The list's prices are those of {usual}, and {route.endpoint} may charge others. If it "
            f"charges the same, add --prices-of {shlex.quote(listing.name)}. {_ask_for_rates(route, listing)}"
        )
    for percent in filter(None, (surcharge_percent(route, listing), *map(OPTION_SURCHARGES.get, route.options))):
        periods = [replace(each, rates=tuple(_raised(rates, percent) for rates in each.rates)) for each in periods]
    if "tiers" in given:
        raise UsageError("Tiers need your own base rates too. Add input and output.")
    if not (changes := {name: given[name] for name in RATE_CLASSES if name in given}):
        return periods
    if any(len(period.rates) > 1 for period in periods):
        raise UsageError(
            f"{listing.name} has long-context tiers, so one rate can't be changed alone. "
            "Give every rate and tier in a file, with --from FILE."
        )
    return [replace(period, rates=(_changed(period.rates[0], changes),)) for period in periods]


def _changed(listed: Rates, changes: Given) -> Rates:
    """A cache read that the list charges as input follows a new input rate."""
    if listed.cache_read == listed.input:
        listed = replace(listed, cache_read=None)
    return per_million(with_cache_read(replace(listed, **changes)))


def _raised(rates: Rates, percent: int) -> Rates:
    priced = {name: rate for name in RATE_CLASSES if (rate := getattr(rates, name)) is not None}
    return replace(rates, **{name: -(-rate * (100 + percent) // 100) for name, rate in priced.items()})


def _listing_notes(route: Route, listing: Listing, periods: list[Period]) -> list[str]:
    notes = [f"Matched {listing.name} in the genai-prices list."]
    if percent := surcharge_percent(route, listing):
        adds = "may add" if route.provider == "azure" else "adds"
        notes.append(f"{route.endpoint} {adds} {percent}% to this model's list prices, and so does the card.")
    elif not has_known_prices(route):
        notes.append(f"These are the provider's list prices. Check that {route.endpoint} charges the same.")
    for option in OPTION_SURCHARGES.keys() & route.options:
        notes.append(f"{option} adds {OPTION_SURCHARGES[option]}% to the list's prices, and so does the card.")
    if route.provider == "azure":
        notes += azure_notes(route, listing.name)
    if route.provider == "openrouter":
        notes.append("OpenRouter charges the price of the host that it picks, which may be above the listed one.")
    if len(periods) > 1:
        notes.append("The listed price changes on a set date, so each period has its own card.")
    if any(period.varies for period in periods):
        notes.append("The listed price varies by the hour or by the model that answers. The card takes the dearest.")
    return notes
