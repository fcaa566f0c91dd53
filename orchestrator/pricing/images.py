"""The most input tokens that one image can cost, by model family. docs/rates.md shows where each figure comes from."""

import re

# The first match counts.
_BOUNDS = (
    (r"claude", 5_000),
    (r"gemini", 8_192),
    (r"gpt-4o-mini", 48_200),
    (r"gpt-4[o.-]|gpt-5(?:\.1)?(?:-(?!\d\b)|$)|\bo[134]\b", 10_100),
    (r"gpt-[56]", 36_100),
)


def image_token_bound(model: str) -> int | None:
    """None where no bound is known."""
    return next((tokens for family, tokens in _BOUNDS if re.search(family, model.lower())), None)
