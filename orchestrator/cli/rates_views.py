"""A rate card as people and programs see it."""

from typing import Any

from actors.money import format_usd, to_usd
from orchestrator.pricing.card import RATE_CLASSES, Card, format_moment
from orchestrator.record.moments import moment


def card_json(card: Card, state: str) -> dict[str, Any]:
    return {
        "model": card.route.name,
        "endpoint": card.route.endpoint,
        "options": card.route.options,
        "digest": card.digest,
        "version": card.version,
        "state": state,
        "valid_from": moment(card.valid_from_ms),
        "valid_until": moment(card.valid_until_ms),
        "rates": [
            {"above_input_tokens": rates.above_input_tokens}
            | {name: None if (rate := getattr(rates, name)) is None else to_usd(rate) for name in RATE_CLASSES}
            for rates in card.rates
        ],
        "prices_of": card.prices_of or None,
        "context_window": card.context_window,
        "output_limit": card.output_limit,
        "image_tokens": card.image_tokens,
        "aliases": card.aliases,
        "covers": card.covers,
        "unbilled_statuses": card.unbilled_statuses,
        "write_off_lost": card.write_off_lost,
    }


def card_text(card: Card, state: str) -> str:
    image = "no bound" if card.image_tokens is None else f"at most {card.image_tokens:,}"
    facts = {
        "endpoint": card.route.endpoint,
        "options": ", ".join(card.route.options),
        "valid": f"{format_moment(card.valid_from_ms)} to {format_moment(card.valid_until_ms)}",
        "tokens": f"window {card.context_window:,}; output {card.output_limit:,}; an image {image}",
        "aliases": ", ".join(card.aliases),
        "covers": ", ".join(card.covers),
        "unbilled": ", ".join(map(str, card.unbilled_statuses)) or "no HTTP status",
        "a loss": "is written off at its bound" if card.write_off_lost else "closes the ceiling",
    }
    lines = [f"  {name:<9} {fact}" for name, fact in facts.items() if fact]
    title = state if state == "draft" else f"{state}, version {card.version}, {card.digest[:12]}"
    return "\n".join([f"{card.route.name} ({title})", *lines, *_rate_table(card)])


def _rate_table(card: Card) -> list[str]:
    absent = "$0.00" if card.is_free else "unpriced"
    rows = [["per million tokens", *(name.replace("_", " ") for name in RATE_CLASSES)]]
    for rates in card.rates:
        label = f"input over {rates.above_input_tokens:,}" if rates.above_input_tokens else "base"
        rows.append(
            [label, *(absent if (r := getattr(rates, name)) is None else format_usd(r) for name in RATE_CLASSES)]
        )
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["  " + row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:])) for row in rows]
