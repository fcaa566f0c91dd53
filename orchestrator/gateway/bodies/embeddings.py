"""Reads an embeddings request, in OpenAI's form or Gemini's. It has no output, so nothing in it is changed."""

from actors.metering.projection import Terms
from actors.ports import Route
from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.fields import Fields
from orchestrator.gateway.bodies.refusals import unbounded
from orchestrator.gateway.bodies.routers import ROUTER_FIELDS, refuse_routing
from orchestrator.gateway.refusal import Refusal
from orchestrator.pricing.refusals import sign_command
from orchestrator.providers import models
from orchestrator.providers.routes import is_makers_own
from orchestrator.providers.wire_json import Json

# What a model puts around each input: its markers, and perhaps a line on the task.
_TOKENS_PER_INPUT = 32


class _EmbeddingsBody(Body):
    """The body of an embeddings request."""

    def _add_inputs(self, inputs: int) -> None:
        self._cap, self._input.is_countable = 0, False
        self._input.add_hidden(inputs * _TOKENS_PER_INPUT)

    def _changes(self, route: Route, cap: int) -> Json:
        return {}


class OpenAIEmbeddingsBody(_EmbeddingsBody):
    """An input is a text, or a list of tokens, each of which takes at least a byte."""

    _names = Fields(f"model input messages {ROUTER_FIELDS}", unread="encoding_format dimensions")

    def _read(self, fields: Json) -> None:
        refuse_routing(self._names, fields, self.model)
        given = fields.get("input")
        inputs = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if fields.get("messages") or not all(map(_is_text, inputs)):
            raise _not_text()
        self._add_inputs(len(inputs))


class GeminiEmbeddingsBody(_EmbeddingsBody):
    """The body of embedContent, or of batchEmbedContents, which is a list of those."""

    _names = Fields("model requests content parts text", unread="role taskType", snake_case=True)

    def _read(self, fields: Json) -> None:
        names = self._names
        requests = [fields, *names.each(fields.get("requests"))]
        for request in requests:
            self._refuse_other_model(request)
            for content in names.each(request.get("content")):
                for part in names.each(content.get("parts")):
                    if any(name != "text" and value is not None for name, value in part.items()):
                        raise _not_text()
        self._add_inputs(len(requests))

    def _held_at(self, route: Route, terms: Terms) -> Terms:
        is_lost = is_makers_own(route) and models.is_of(models.EMBEDS_WITHOUT_USAGE, route.model)
        if is_lost and not terms.write_off_lost:
            message = (
                f"Google reports no usage for {route.model}, so the cost of each request would be unknown. Use "
                f"gemini-embedding-2, or count each at its worst case: {sign_command(route)} --renew --write-off-lost"
            )
            raise Refusal(400, "unpriced_usage", message)
        return terms


def _is_text(given: object) -> bool:
    return not isinstance(given, dict | list) or (isinstance(given, list) and set(map(type, given)) <= {int})


def _not_text() -> Refusal:
    return unbounded("embeddings of anything but text or tokens", "Send only those.")
