"""The settings that change every rate, so that a route with one has a card of its own."""

from orchestrator.providers.presets import STANDARD_TIERS

# Each setting, and its value at the standard prices.
STANDARD_OPTIONS = {"service_tier": "default", "speed": "standard", "inference_geo": "global"}


def price_option(name: str, value: str | None) -> str | None:
    """The route's option for a setting's value, and None at the standard prices."""
    if name == "service_tier":
        # "fast" is another name for "priority", and replies carry the latter.
        value = None if value in STANDARD_TIERS else "priority" if value == "fast" else value
    return None if value in (None, STANDARD_OPTIONS[name]) else f"{name}={value}"
