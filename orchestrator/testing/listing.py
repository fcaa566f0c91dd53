"""The simulated provider's list of models, in the form of the protocol that asks for it."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from orchestrator.testing.loopback import Exchange
from orchestrator.testing.prices import Prices
from orchestrator.testing.wire import anthropic, gemini, openai_chat
from orchestrator.testing.wire.protocol import Json

PATH = re.compile(r".*?/models(?:/(?P<model>.+))?")
_ANY_MODEL = "simulated"


def answer(exchange: Exchange, model: str | None, prices: Prices | Mapping[str, Prices], window_tokens: int) -> None:
    """Answer a request for models, or for the `model` in the path. With one price for all, any exists and one is
    listed."""
    model = model and unquote(model)
    names = [model or _ANY_MODEL] if isinstance(prices, Prices) else [name.split(":", 1)[-1] for name in prices]
    entries: list[Json]
    if "anthropic-version" in exchange.headers:
        error = anthropic.error
        entries = [
            {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z"} for name in names
        ]
        listing: Json = {"data": entries, "has_more": False, "first_id": None, "last_id": None}
    elif exchange.path.startswith("/v1beta/") or any(name.startswith("x-goog-") for name in exchange.headers):
        error = gemini.error
        entries = [{"name": f"models/{name}", "inputTokenLimit": window_tokens} for name in names]
        listing = {"models": entries}
    else:
        error = openai_chat.error
        entries = [{"id": name, "object": "model", "created": 0, "owned_by": "simulated"} for name in names]
        listing = {"object": "list", "data": entries}
    if model is None:
        exchange.answer(200, {}, listing)
    elif model in names:
        exchange.answer(200, {}, entries[names.index(model)])
    else:
        exchange.answer(404, {}, error(404, f"The model `{model}` does not exist.", "model_not_found"))
