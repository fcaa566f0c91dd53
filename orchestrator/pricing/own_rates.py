"""The operator's own rates, completed with those for the caching that a provider does unasked."""

import re
from dataclasses import replace

from actors.errors import UsageError
from orchestrator.pricing.card import RATE_CLASSES, Rates, per_million, with_cache_read
from orchestrator.pricing.given import Given
from orchestrator.pricing.price_list import Listing
from orchestrator.providers.models import WRITES_CACHE_UNASKED


def own_rates(given: Given, listing: Listing | None, at_ms: int) -> tuple[tuple[Rates, ...], list[str]]:
    """The base rates and the tiers, and notes for whoever signs them. `given` has an input and an output rate."""
    base = Rates(0, given["input"], given["output"], *(given.get(name) for name in RATE_CLASSES[2:]))
    tiers = [per_million(rates) for rates in (base, *given.get("tiers", ()))]
    listed, notes = _listed(listing, at_ms), ["The rates are your own."]
    if any(rates.cache_read is None and rates.input for rates in tiers):
        notes.append("Cache reads are drafted at the input rate. If they cost less, give --cache-read.")
    if listing and re.match(WRITES_CACHE_UNASKED, listing.name) and listed and listed[0].input:
        completed = [_with_cache_write(rates, listed[0]) for rates in tiers]
        if completed != tiers:
            notes.append("This model writes to the cache unasked. Writes are drafted in the list's ratio to input.")
        tiers = completed
    if len(listed) > len(tiers):
        start = listed[-1].above_input_tokens
        notes.append(f"The list has dearer rates above {start:,} input tokens. Give tiers with --from FILE.")
    return tuple(map(with_cache_read, tiers)), notes


def _listed(listing: Listing | None, at_ms: int) -> tuple[Rates, ...]:
    try:
        return listing.periods((), at_ms, at_ms + 1)[0].rates if listing else ()
    except UsageError:
        return ()


def _with_cache_write(own: Rates, listed: Rates) -> Rates:
    if own.cache_write is not None or listed.cache_write is None:
        return own
    return replace(own, cache_write=-(-own.input * listed.cache_write // listed.input))
