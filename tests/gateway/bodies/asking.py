"""Bodies in each protocol, and what the reader makes of them under a real card's terms."""

import json
from dataclasses import replace

import pytest

from actors.errors import NoVerifiedCard
from actors.ports import Route
from orchestrator.gateway.bodies.reading import read_body
from orchestrator.gateway.calls import find_call
from orchestrator.gateway.refusal import Refusal
from orchestrator.pricing.card import Card, Rates
from orchestrator.providers.routes import resolve_route

MESSAGES, RESPONSES, CHAT = "/anthropic/v1/messages", "/openai/v1/responses", "/openai/v1/chat/completions"
GEMINI = "/gemini/v1beta/models/m:generateContent"
ALL = (MESSAGES, RESPONSES, CHAT, GEMINI)
LOOPBACK = "http://127.0.0.1:9"
WINDOW, IMAGE, MARGIN = 1_000_000, 3_000, 1_024
# Dollars per million tokens: input 1, output 10, cache reads 0.10, writes 1.25, one-hour writes 2.
RATES = Rates(0, 1_000_000, 10_000_000, 100_000, 1_250_000, 2_000_000)
_CARD = Card(Route("", "", "", ""), 1, 0, 2**45, (RATES,), WINDOW, WINDOW, IMAGE, (), (), (), False)


def body(path, *parts, **fields):
    """A user's message of these parts. It has no cap."""
    if "gemini" in path:
        return {"contents": [{"role": "user", "parts": list(parts) or [{"text": "Hi"}]}], **fields}
    message = {"role": "user", "content": list(parts) or "Hi"}
    return {"model": "m", "input" if path == RESPONSES else "messages": [message], **fields}


def capped(path, cap):
    if path == GEMINI:
        return {"generationConfig": {"maxOutputTokens": cap}}
    return {"max_output_tokens" if path == RESPONSES else "max_tokens": cap}


class Asked:
    """One request, read and quoted. `signed` are the options that have a card, and `card` changes its fields."""

    def __init__(self, path, document, url=None, signed=((),), default_cap=32_768, **card):
        def terms_of(route):
            if route.options not in signed:
                raise NoVerifiedCard(str(route.options))
            return replace(_CARD, route=route, **card).terms

        self.data = document if isinstance(document, bytes) else json.dumps(document).encode()
        call = find_call("POST", path, "")
        self.body = read_body(call, self.data)
        route = resolve_route(f"{call.provider}:{self.body.model}", url, environ={})
        self.quote = self.body.quote(route, terms_of, default_cap)
        self.cap, self.bound = self.quote.max_output_tokens, self.quote.input_bound_tokens
        self.hold = self.quote.terms.worst_case_microusd(self.bound, self.cap)

    def sent(self, cap=None):
        return self.body.to_send(self.quote, self.cap if cap is None else cap)

    def changes(self, cap=None):
        """The fields that the provider gets otherwise than the client sent them."""
        before, after = json.loads(self.data), json.loads(self.sent(cap))
        assert before.keys() <= after.keys()
        return {name: value for name, value in after.items() if name not in before or before[name] != value}


def refusal(path, document, reason, **options):
    """The message."""
    with pytest.raises(Refusal) as caught:
        Asked(path, document, **options)
    assert (caught.value.status, caught.value.reason) == (400, reason)
    return caught.value.message
