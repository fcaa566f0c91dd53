"""The most input tokens that one image can cost, by model family. docs/rates.md shows where each figure comes from."""

import re

# The first match counts.
_BOUNDS = (
    (r"claude", 5_000),
    (r"gemini", 8_192),
    (r"gpt-4o-mini", 48_200),
    (r"gpt-4|gpt-5(?:\.[12])?(?![.\d])|\bo[134]\b", 4_000),
)


def image_token_bound(model: str) -> int | None:
    """None where no bound is known."""
    return next((tokens for family, tokens in _BOUNDS if re.search(family, model.lower())), None)
