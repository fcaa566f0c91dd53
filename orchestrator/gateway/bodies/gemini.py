"""Reads a generateContent request."""

from actors.ports import Route
from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.fields import Fields, whole_number
from orchestrator.providers.wire_json import Json


class GeminiBody(Body):
    """The body of a generateContent request."""

    _names = Fields("generationConfig maxOutputTokens candidateCount serviceTier", snake_case=True)
    _tier_field = "serviceTier"

    def _read(self, fields: Json) -> None:
        config = self._names.of(fields.get("generationConfig"), "generationConfig")
        self._cap = whole_number(config, "maxOutputTokens", 1)
        self._read_choices(config, "candidateCount")
        self._read_tier(fields)

    def _changes(self, route: Route, cap: int) -> Json | None:
        return {} if cap == self._cap else {"generationConfig": {"maxOutputTokens": cap}}
