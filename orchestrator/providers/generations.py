"""The usage of a lost request, from OpenRouter's generation endpoint."""

import re
from typing import Any

import anyio

from actors.dispatch.endings import NO_REPLY, Lost, Metered
from actors.messages import clean_text
from actors.ports import Route
from orchestrator.providers.decoders.charges import reported_microusd
from orchestrator.providers.decoders.counts import count, has_counts, inclusive_usage
from orchestrator.providers.post import Post
from orchestrator.providers.presets import STANDARD_TIERS
from orchestrator.providers.queries import Queries
from orchestrator.providers.wire_json import Json

MAX_SECONDS = 30.0
FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 4.0

GENERATION_ID = re.compile(r"gen-[A-Za-z0-9_-]{1,128}")
# What else changes the price, by the count that shows it.
_MODIFIERS = {
    "num_search_results": "server_tool=web_search",
    "num_fetches": "server_tool=web_fetch",
    "num_input_audio_prompt": "audio_tokens",
    "native_tokens_completion_images": "image_output_tokens",
}


def generation_url(route: Route, generation_id: str) -> str:
    return f"{route.endpoint}{'/v1' if route.protocol == 'anthropic' else ''}/generation?id={generation_id}"


async def find_usage(queries: Queries, post: Post, generation_id: str, lost: Lost) -> Metered | None:
    """Poll for a lost request's usage. A generation is listed a little after it ends, and is not found until then."""
    wait = FIRST_WAIT_SECONDS
    with anyio.move_on_after(MAX_SECONDS):
        while True:
            async with queries.turns:
                status, document, _ = await queries.ask(post)
            if status == 200 and (found := _metered(document, generation_id, lost)):
                return found
            if status in (401, 403):
                break
            await anyio.sleep(wait)
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)
    return None


def _metered(document: Any, generation_id: str, lost: Lost) -> Metered | None:
    """The usage in a looked-up generation. None unless it has ended, and has its billed counts and its cost."""
    try:
        generation = document["data"]
        has_ended = generation.get("finish_reason") or generation.get("cancelled") is True
        if generation["id"] != generation_id or not has_ended:
            return None
        if not has_counts(generation, "native_tokens_prompt", "native_tokens_completion"):
            return None
        if generation.get("is_byok") and not has_counts(generation, "upstream_inference_cost"):
            return None  # The fee alone can't show that the counts leave out a cache write.
        prompt, read, output, reasoning = (
            count(generation, f"native_tokens_{name}") for name in ("prompt", "cached", "completion", "reasoning")
        )
        usage = inclusive_usage(prompt, read, 0, output, 0, reasoning)
        charge = {"cost": generation["total_cost"], "is_byok": generation.get("is_byok"), "cost_details": generation}
        model, reported = clean_text(generation["model"]), reported_microusd(charge, from_openrouter=True)
        modifiers = _modifiers(generation)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None
    if reported is None or not usage.is_evidence:
        return None
    failure = None if lost.reply else lost.failure
    return Metered(usage, lost.reply or NO_REPLY, model, modifiers, failure, lost.provider_request_id, reported)


def _modifiers(generation: Json) -> tuple[str, ...]:
    names = [modifier for name, modifier in _MODIFIERS.items() if count(generation, name)]
    tier = clean_text(generation.get("service_tier") or "default").lower()
    # OpenRouter charges the standard price for its own reserved capacity.
    return tuple(sorted(names if tier in (*STANDARD_TIERS, "provisioned") else [*names, f"service_tier={tier}"]))
