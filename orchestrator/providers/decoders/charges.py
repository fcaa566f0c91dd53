"""What a provider itself says that a request cost."""

import math
from fractions import Fraction

from actors.money import MAX_USD, MICROUSD_PER_USD
from orchestrator.providers.wire_json import Json


def reported_microusd(counts: Json, from_openrouter: bool) -> int | None:
    """OpenRouter's `usage.cost`, rounded up. Other hosts have a `cost` too, in credits or in other currencies."""
    own_key = counts.get("is_byok")
    # That flag marks OpenRouter's form, also when a proxy passes it on.
    if not (from_openrouter or isinstance(own_key, bool)) or (dollars := _dollars(counts.get("cost"))) is None:
        return None
    # With the user's own upstream key, `cost` is only OpenRouter's fee. Without, the upstream amount is a part of it.
    if own_key is True and isinstance(details := counts.get("cost_details"), dict):
        dollars += _dollars(details.get("upstream_inference_cost")) or 0
    return math.ceil(min(dollars, Fraction(MAX_USD)) * MICROUSD_PER_USD)


def _dollars(value: object) -> Fraction | None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        return None
    return Fraction(repr(value))  # The digits that the server wrote, and not the binary fraction nearest to them.
