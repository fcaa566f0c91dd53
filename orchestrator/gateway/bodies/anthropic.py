"""Reads a Messages request."""

from actors.ports import Route
from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.fields import Fields, text, whole_number
from orchestrator.gateway.bodies.refusals import server_tool
from orchestrator.providers.wire_json import Json


class MessagesBody(Body):
    """The body of a Messages request."""

    _names = Fields("model max_tokens service_tier tools type")

    def _read(self, fields: Json) -> None:
        self._cap = whole_number(fields, "max_tokens", 1)
        self._read_tier(fields)
        for tool in self._names.each(fields.get("tools"), "A tool"):
            if (kind := text(tool, "type")) not in ("", "custom"):
                raise server_tool(kind)

    def _changes(self, route: Route, cap: int) -> Json | None:
        return {} if cap == self._cap else {"max_tokens": cap}
