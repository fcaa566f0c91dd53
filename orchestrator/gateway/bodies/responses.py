"""Reads a Responses request."""

from actors.ports import Route
from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.fields import Fields, text, whole_number
from orchestrator.gateway.bodies.refusals import server_tool
from orchestrator.providers.wire_json import Json


class ResponsesBody(Body):
    """The body of a Responses request."""

    _names = Fields("model max_output_tokens service_tier tools type")
    _least_cap = 16

    def _read(self, fields: Json) -> None:
        self._cap = whole_number(fields, "max_output_tokens", 1)
        self._read_tier(fields)
        for tool in self._names.each(fields.get("tools"), "A tool"):
            if (kind := text(tool, "type")) not in ("function", "custom"):
                raise server_tool(kind)

    def _changes(self, route: Route, cap: int) -> Json | None:
        return {} if cap == self._cap else {"max_output_tokens": cap}
