"""What is known of particular models. It goes stale, so it is data, and all of it is here."""

import re

# The names that docs, the demo and messages give as examples.
CURRENT = {
    "anthropic": "anthropic:claude-sonnet-5-6",
    "openai": "openai:gpt-6.2-sol",
    "gemini": "gemini:gemini-3.8-flash",
}
CURRENT_CHEAP = "anthropic:claude-haiku-5-5"
EXAMPLE = CURRENT["anthropic"]

# Windows that the price list leaves out. Where its entry spans several releases, this is the smallest of theirs.
WINDOWS = {
    **dict.fromkeys(("gemini-2.5-pro", "gemini-3-pro-preview", "gemini-3.1-pro-preview"), 1_048_576),
    **dict.fromkeys(("llama-3.1-8b-instant", "llama-3.3-70b-versatile"), 131_072),
    "meta-llama/llama-4-scout-17b-16e-instruct": 131_072,
    **dict.fromkeys(("mistral-medium-latest", "mistral-small-latest"), 256_000),
    **dict.fromkeys(("mistral-large", "ministral-8b-latest"), 128_000),
}
# The price list has no output limits. A provider refuses a cap above its model's.
OUTPUT_LIMITS = {
    **dict.fromkeys(("gpt-4-turbo", "gpt-4o-2024-05-13", "claude-3-haiku", "claude-3-opus-latest"), 4_096),
    **dict.fromkeys(("claude-sonnet-5-6", "claude-haiku-5-5", "gpt-6.2-sol"), 128_000),
    "gemini-3.8-flash": 65_536,
}
# Dated releases that are listed at more than the name that they are a release of, so its card doesn't price them.
DEARER_RELEASES = {
    "gpt-4o": ("gpt-4o-2024-05-13",),
    "gpt-3.5-turbo": ("gpt-3.5-turbo-0301", "gpt-3.5-turbo-0613", "gpt-3.5-turbo-1106"),
    "gemini-2.5-flash-preview": ("gemini-2.5-flash-preview-09-2025",),
    "ministral-3b": ("ministral-3b-2512",),
    "ministral-8b": ("ministral-8b-2512",),
    "mistral-medium": ("mistral-medium-2312", "mistral-medium-2604"),
    "mistral-medium-latest": ("mistral-medium-2312",),
}
# Regional hosts: the percent that each adds to list prices, and the older models that it spares.
SURCHARGES = dict.fromkeys(("eu.api.openai.com", "us.api.openai.com"), (10, r"gpt-[34]|gpt-5(?:\.[123])?(?:-|$)|o\d"))
# These listings write to the cache unasked, at a price of its own where the list has one.
WRITES_CACHE_UNASKED = r"openai(?:-chat)?:|openrouter:openai/"
# Another model answers to these names, and replies may carry its name.
SERVED_AS = {
    **dict.fromkeys(("deepseek-chat", "deepseek-reasoner"), ("deepseek-v4-flash", "deepseek-flash")),
    **dict.fromkeys(("deepseek-v4-flash", "deepseek-v4-pro"), ("deepseek-flash",)),
    "gemini-2.5-pro": ("gemini-3.8-flash",),
    "gemini-2.5-flash": ("gemini-3.5-flash-lite",),
}
# The most input tokens that one image can cost, by family. The first match counts. docs/rates.md gives the sources.
_IMAGE_TOKENS = (
    (r"claude", 5_000),
    (r"gemini", 8_192),
    (r"gpt-4o-mini", 48_200),
    (r"gpt-4[o.-]|gpt-5(?:\.1)?(?:-(?!\d\b)|$)|\bo[134]\b", 10_100),
    (r"gpt-[56]", 36_100),
)


def image_token_bound(model: str) -> int | None:
    """None where no bound is known."""
    return next((tokens for family, tokens in _IMAGE_TOKENS if re.search(family, model.lower())), None)
