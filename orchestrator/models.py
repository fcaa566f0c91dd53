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
# The price list has no output limits. These are below the default cap, which their providers would refuse.
OUTPUT_LIMITS = dict.fromkeys(("gpt-4-turbo", "gpt-4o-2024-05-13", "claude-3-haiku", "claude-3-opus-latest"), 4_096)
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
