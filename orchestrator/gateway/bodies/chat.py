"""Reads a Chat Completions request, in any server's dialect."""

from actors.ports import Route
from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.fields import Fields, switch, whole_number
from orchestrator.providers.encoders.dialects import NEW_CAP, OLD_CAP, dialect_of
from orchestrator.providers.wire_json import Json


class ChatBody(Body):
    """The body of a Chat Completions request."""

    _names = Fields("model max_tokens max_completion_tokens n service_tier stream stream_options include_usage")

    def _read(self, fields: Json) -> None:
        self._caps = {name: cap for name in (OLD_CAP, NEW_CAP) if (cap := whole_number(fields, name, 1))}
        self._cap = max(self._caps.values(), default=None)
        self._read_choices(fields, "n")
        self._read_tier(fields)
        options = self._names.of(fields.get("stream_options"), "stream_options")
        self.hides_usage = switch(fields, "stream") and not switch(options, "include_usage")

    def _changes(self, route: Route, cap: int) -> Json | None:
        dialect = dialect_of(route)
        changes: Json = {name: cap for name, own in self._caps.items() if own > cap}
        if self._caps.keys().isdisjoint(dialect.obeyed_caps):
            changes |= {name: cap for name in dialect.cap_fields if name not in self._caps}
        if self.hides_usage and dialect.takes_stream_options:
            changes["stream_options"] = {"include_usage": True}
        return changes
