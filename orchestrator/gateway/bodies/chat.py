"""Reads a Chat Completions request, in any server's dialect."""

from actors.context.assembly import most_bytes
from actors.metering.projection import Terms
from actors.money import round_up
from actors.ports import Route
from orchestrator.gateway.bodies.fields import Fields, switch, text
from orchestrator.gateway.bodies.openai_style import SHARED_FIELDS, OpenAIStyleBody
from orchestrator.gateway.bodies.refusals import unbounded
from orchestrator.providers.encoders.dialects import NEW_CAP, OLD_CAP, likely_dialect
from orchestrator.providers.wire_json import Json, dump_large

_PLAIN_MESSAGE = frozenset({"role", "content", "tool_calls", "tool_call_id"})


class ChatBody(OpenAIStyleBody):
    """The body of a Chat Completions request."""

    _names = Fields(
        f"{SHARED_FIELDS} {NEW_CAP} messages stream_options include_usage prediction images chat_template extra_body "
        "google cached_content",
        unread="text name function tool_calls tool_call_id reasoning_content refusal temperature tool_choice",
    )
    _cap_fields = (OLD_CAP, NEW_CAP, "n_predict")

    def _read(self, fields: Json) -> None:
        names = self._names
        self._read_shared(fields)
        self._input.is_countable = False
        options = names.of(fields.get("stream_options"), "stream_options")
        self.hides_usage = switch(fields, "stream") and not switch(options, "include_usage")
        self._predicted_tokens = most_bytes(dump_large(fields["prediction"])) if fields.get("prediction") else 0
        # vLLM runs a template that comes with the request, and Google takes the name of a stored cache.
        google = names.of(names.of(fields.get("extra_body"), "extra_body").get("google"), "google")
        if fields.get("chat_template") or google.get("cached_content"):
            self._input.add_unseen()
        for tool in names.each(fields.get("tools")):
            self._read_marks(tool)
            if (kind := text(tool, "type")) not in ("function", "custom") and (kind or "function" not in tool):
                self._add_server_tool(kind or next(iter(tool), ""), tool)
        for message in names.each(fields.get("messages")):
            if not _PLAIN_MESSAGE.issuperset(message):
                self._read_extras(message)
            if not isinstance(content := message.get("content"), str):
                self._read_parts(content, takes_images=message.get("role") == "user")

    def _read_extras(self, message: Json) -> None:
        self._read_marks(message)
        if message.get("images") or message.get("audio"):
            self._input.add_unseen()
        if message.get("audio"):
            self._needs.add_audio()

    def _held_at(self, route: Route, terms: Terms) -> Terms:
        """The part of a prediction that the reply doesn't use is billed as output."""
        if self.choices > 1 and route.provider == "llamacpp" and not terms.is_free:
            raise unbounded(
                "several replies from llama.cpp, which reports the usage of one", "Send a request for each."
            )
        terms = super()._held_at(route, terms)
        if not self._predicted_tokens:
            return terms
        return terms.with_fee(round_up(self._predicted_tokens * max(rates.output_rate for rates in terms.rates)))

    def _changes(self, route: Route, cap: int) -> Json:
        dialect = likely_dialect(route)
        changes = self._cap_changes(
            cap, dialect.cap_fields if self._caps.keys().isdisjoint(dialect.obeyed_caps) else ()
        )
        if self.hides_usage and dialect.takes_stream_options:
            changes["stream_options"] = {"include_usage": True}
        return changes
