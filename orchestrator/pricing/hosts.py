"""What a route's host charges, beside the price list."""

import re
from urllib.parse import urlsplit

from actors.ports import Route
from orchestrator.pricing.price_list import Listing
from orchestrator.providers.models import SURCHARGES
from orchestrator.providers.presets import PRESETS


def has_known_prices(route: Route) -> bool:
    """Whether the host is the provider's usual one, or a regional one whose surcharge is known."""
    return urlsplit(route.endpoint).hostname in (urlsplit(PRESETS[route.provider].default_url).hostname, *SURCHARGES)


def surcharge_percent(route: Route, listing: Listing) -> int:
    percent, spared = SURCHARGES.get(urlsplit(route.endpoint).hostname or "", (0, ""))
    return 0 if re.match(spared, listing.model_ids[0]) else percent
