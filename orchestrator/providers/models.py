"""What is known of particular models. It goes stale, so it is data, and all of it is here."""

import re
from functools import lru_cache
from typing import Any

# The names that docs, the demo and messages give as examples.
CURRENT = {
    "anthropic": "anthropic:claude-sonnet-5-6",
    "openai": "openai:gpt-6.2-sol",
    "gemini": "gemini:gemini-3.8-flash",
}
CURRENT_CHEAP = "anthropic:claude-haiku-5-5"
EXAMPLE = CURRENT["anthropic"]
_CURRENT_ELSEWHERE = {
    "openai-chat": CURRENT["openai"],
    "openrouter": "openrouter:anthropic/claude-sonnet-5.6",
    "groq": "groq:openai/gpt-oss-120b",
    "deepseek": "deepseek:deepseek-flash",
    "mistral": "mistral:mistral-medium-latest",
}

# Windows that the price list leaves out. Where its entry spans several releases, this is the smallest of theirs.
WINDOWS = {
    **dict.fromkeys(("gemini-2.5-pro", "gemini-3-pro-preview", "gemini-3.1-pro-preview"), 1_048_576),
    **dict.fromkeys(("llama-3.1-8b-instant", "llama-3.3-70b-versatile"), 131_072),
    "gemini-embedding-001": 2_048,
    "meta-llama/llama-4-scout-17b-16e-instruct": 131_072,
    **dict.fromkeys(("mistral-medium-latest", "mistral-small-latest"), 256_000),
    **dict.fromkeys(("mistral-large", "ministral-8b-latest"), 128_000),
}
# The price list has no output limits. A provider refuses a cap above its model's.
OUTPUT_LIMITS = {
    **dict.fromkeys(("gpt-4-turbo", "gpt-4o-2024-05-13", "claude-3-haiku", "claude-3-opus-latest"), 4_096),
    **dict.fromkeys(("claude-sonnet-5-6", "claude-haiku-5-5", "gpt-6.2-sol"), 128_000),
    **dict.fromkeys(("gpt-5", "gpt-5-mini", "gpt-5-nano", "gpt-5.1", "gpt-5.2"), 128_000),
    "gemini-3.8-flash": 65_536,
}
# The limits under 64,000, by family, for a request that has no cap of its own. The first match counts.
_LOW_OUTPUT_LIMITS = (
    (r"gpt-4o-2024-05-13|gpt-3\.5|gpt-4(?![o.])|claude-3-(haiku|opus|sonnet)", 4_096),
    (r"claude-3[.-]5|gemini-(1\.5|2\.0)|gemma-?[23]|llama-4-", 8_192),
    (r"gpt-4o|gpt-4\.5|gpt-[\d.]*-?chat|gpt-audio|qwen/qwen3\.[68]-27b|kimi-k2-instruct", 16_384),
    (r"claude-opus-4([.-][01]|-\d{8}|$)", 32_000),
    (r"gpt-4\.1|gemma-4|llama-3\.3-70b-versatile|qwen/qwen3-32b", 32_768),
)
# Families that keep part of their window for output whatever the cap is: the most input, by the window's size.
_INPUT_LIMITS = ((r"\bgpt-[56]", {400_000: 272_000, 1_050_000: 922_000}),)
# Dated releases that cost more than the model's undated name. That name's card doesn't price them.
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
# The percent that each of these options adds to list prices.
OPTION_SURCHARGES = {"inference_geo=us": 10}
# These listings write to the cache unasked, at a price of its own where the list has one.
WRITES_CACHE_UNASKED = r"openai(?:-chat)?:|openrouter:openai/|(?:azure|bedrock|vertex):.*gpt-"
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

# Families, as patterns that `is_of` looks for in a name.
_GPT_5_6_ON = r"\bgpt-(5\.[6-9]|[6-9])"
RUNS_OWN_TOOLS = r":online\b|-search-(preview|api)|deep-?research|^(groq/)?compound|(^|[/-])sonar"
PICKS_A_MODEL = r"^openrouter/(auto|fusion|pareto)|@preset/"
MAKES_MEDIA = r"(gemini|gpt)-.*-(image|tts)\b|nano-banana"
EMBEDS = r"embed"
EMBEDS_WITHOUT_USAGE = r"^(gemini-embedding-(001|exp)|text-embedding-00|embedding-)"  # At Google.
HAS_HIDDEN_SETTINGS = r"@preset/"  # Which may turn on a search.
TAKES_ANY_ORDER_OF_ROLES = r"claude|gemini|\bgpt-\d|^o\d"  # No chat template lies behind these.
# These patterns leave out open models that are named after Claude or Gemini.
CLAUDE = r"^(\w+\.)?(anthropic[./])?claude"
GEMINI = r"^(google/)?gemini"
# Too old for native typed output, or made for something else.
TAKES_NO_SCHEMA = (
    r"claude-([123]\b|instant|(opus|sonnet)-4([.-]0|[-@]\d{8}|$))|gemini-1\b|\bgpt-(3\.?5|4(?![o.])|4o-2024-05-13)"
    rf"|chatgpt-4o|\bo1-(mini|preview)|gpt.*-(audio|realtime)|{MAKES_MEDIA}|{RUNS_OWN_TOOLS}"
)
WRITES_IN_CHANNELS = r"gpt-oss"  # Some servers' grammars leave it no way to open its answer's channel.
READS_DOCUMENTS = r"claude|gemini|\bgpt-(4o|4\.|[5-9])|(^|/)o[134]\b(?!-mini)"
BEFORE_GEMINI_3 = r"gemini-[12]\b|gemma"  # A tool's result can't hold a file, and a schema can't go with tools.
ENCRYPTS_REASONING = r"^(o\d|gpt-[5-9])(?!.*chat)"
CACHES_ONLY_AT_MARKERS = r"claude"
BILLS_MARKED_CACHE_WRITES = rf"claude|gemini|qwen|{_GPT_5_6_ON}"  # Others ignore a mark.
OPENAIS_OWN = r"^(gpt-(?!oss)|chatgpt-|o\d)"
# These match a cache by key and by breakpoint. From GPT-6.2, `instructions` come after the input and are never cached.
CACHES_BY_KEY = _GPT_5_6_ON
NO_CHAT_TOOLS_WHILE_THINKING = _GPT_5_6_ON
# These don't think unless they are told how much, and refuse a request for a summary of no thinking.
THINKS_ONLY_IF_TOLD = (
    r"claude-([123]\b|\w+-4([.-][015]\b|[-@]\d{8}|$))|gemini-(1\b|2\.0|(2\.5-)?flash-lite)|gemma-?[23]"
    r"|\b(chat)?gpt-([34]|5-chat)"
)
# Their chat templates write the opening tag of the thinking, when thinking is on.
MAY_BEGIN_IN_THINKING = (
    r"deepseek-(r1|v3\.[1-9]|v4)|\bqwq|\bqwen-?3\.[5-9]|-thinking|glm-(4\.[7-9]|[5-9])|minimax-m[2-9]"
)
# The first match counts.
_LEAST_THINKING: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"claude-(fable|mythos|(opus|sonnet)-5[.-][5-9]\b)", {"reasoning_effort": "low"}),
    (r"gemini-2\.5-pro", {"thinking_tokens": 128}),
    (r"gemini-(3[.\d]*-pro|3\.[7-9]-flash(?!-lite)|4-)", {"reasoning_effort": "low"}),
    (r"gpt-5-pro", {"reasoning_effort": "high"}),
    (r"gpt-5\.\d-(pro|chat)", {"reasoning_effort": "medium"}),
    (r"gpt-5(-mini|-nano)?(-\d{4}|$)", {"reasoning_effort": "minimal"}),
    (r"gpt-6[.\d]*-astra|gpt-6\.[1-9]-sol|gpt-oss|(^|/)o[134]\b", {"reasoning_effort": "low"}),
)

# How models open and close their thinking, which a server with no parser for it leaves in the text.
THINKING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "seed:think", "mm:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
# How a tool call begins or ends in the text, when the server's parser has missed it.
CALL_OPENINGS = ("<tool_call>\n", "<tool_call>{", "<function=", "[TOOL_CALLS]", "<|python_tag|>")
CALL_CLOSINGS = (
    "</tool_call>",
    "<tool_call|>",
    "</function_calls>",
    "</minimax:tool_call>",
    "</parameter>\n</function>",
    "<|tool_calls_section_end|>",
    "<\uff5ctool\u2581calls\u2581end\uff5c>",
)


def image_token_bound(model: str) -> int | None:
    """The most tokens that this model bills for one image, or None if no bound is known."""
    return next((tokens for family, tokens in _IMAGE_TOKENS if is_of(family, model)), None)


def known_input_limit(model: str, window_tokens: int) -> int | None:
    """The model's limit on input tokens, or None if input may fill the window, as far as is known."""
    limits = next((limits for family, limits in _INPUT_LIMITS if is_of(family, model)), {})
    return next((limit for window, limit in limits.items() if limit < window_tokens <= window), None)


@lru_cache(1024)
def known_output_limit(model: str) -> int | None:
    """The most that a cap may be, for a model of a family that has a low limit."""
    return next((tokens for family, tokens in _LOW_OUTPUT_LIMITS if is_of(family, model)), None)


def current_model(provider: str) -> str | None:
    """A name to offer in place of one that the provider doesn't know. None for a server of the user's own models."""
    return CURRENT.get(provider) or _CURRENT_ELSEWHERE.get(provider)


def is_of(family: str, model: str) -> bool:
    """Whether a model is in one of the families above."""
    return re.search(family, model.lower()) is not None


def least_thinking(model: str) -> dict[str, Any] | None:
    """The settings that come nearest to no thinking, for a model that refuses to turn it off."""
    return next((settings for family, settings in _LEAST_THINKING if is_of(family, model)), None)
