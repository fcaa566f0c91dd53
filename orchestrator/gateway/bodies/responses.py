"""Reads a Responses request."""

from actors.ports import Route
from orchestrator.gateway.bodies.body import BUILT_IN_TOOL_TOKENS
from orchestrator.gateway.bodies.fields import Fields, is_set, text
from orchestrator.gateway.bodies.openai_style import SHARED_FIELDS, OpenAIStyleBody
from orchestrator.gateway.bodies.refusals import unbounded
from orchestrator.providers.encoders.dialects import NEW_CAP
from orchestrator.providers.wire_json import Json

_CAP = "max_output_tokens"
_UNBOUNDED = {
    "background": "a response that goes on after its request has ended",
    "prompt": "a stored prompt, which may name tools",
    "context_management": "compaction at the provider",
}
_STORED = ("previous_response_id", "conversation")
_SEARCHES = ("web_search", "web_search_2025_08_26")  # The preview has other fees.
_CLIENT_TOOLS = frozenset({"local_shell", "apply_patch", "computer", "computer_use_preview"})
# All that these hold is text, and in the body.
_TEXT_ITEMS = frozenset(
    {"function_call", "custom_tool_call", "computer_call", "tool_search_call"}
    | {f"{tool}_call{side}" for tool in ("local_shell", "shell", "apply_patch") for side in ("", "_output")}
)
_RESULT_ITEMS = frozenset({"function_call_output", "custom_tool_call_output", "computer_call_output"})
_TOOL_ITEMS = frozenset({"additional_tools", "tool_search_output"})


class ResponsesBody(OpenAIStyleBody):
    """The body of a Responses request."""

    _names = Fields(
        f"{SHARED_FIELDS} {_CAP} {NEW_CAP} input instructions output encrypted_content environment execution "
        f"add replace max_tool_calls {' '.join((*_UNBOUNDED, *_STORED))}",
        unread="text name call_id arguments status summary description parameters strict annotations",
    )
    _cap_fields = (_CAP, NEW_CAP, "n_predict")  # llama.cpp puts the other two before the protocol's own.
    _least_cap = 16

    def _read(self, fields: Json) -> None:
        names = self._names
        self._read_shared(fields)
        if self.choices > 1:  # It is no part of the protocol. llama.cpp takes it, and reports the usage of one.
            raise unbounded("several replies to one Responses request", "Send a request for each.")
        self._refuse_any(fields, _UNBOUNDED)
        if any(is_set(fields.get(name)) for name in _STORED):
            self._input.add_unseen()
        self._read_tools(fields.get("tools"))
        for name in ("instructions", "input"):
            for item in names.each(fields.get(name)):
                self._read_item(item)

    def _changes(self, route: Route, cap: int) -> Json:
        return self._cap_changes(cap, (_CAP,))

    def _read_item(self, item: Json) -> None:
        kind = text(item, "type")
        if kind in ("", "message") and "content" in item:
            self._read_marks(item)
            if not isinstance(item["content"], str):
                self._read_parts(item["content"])
        elif kind in _RESULT_ITEMS:
            if not isinstance(item.get("output"), str):
                self._read_parts(item.get("output"))
        elif kind in _TOOL_ITEMS:
            self._read_tools(item.get("tools"))
        elif kind == "configuration_update":
            self._read_update(item)
        elif kind == "compaction_trigger":
            raise unbounded("compaction at the provider (a compaction_trigger item)")
        elif not (kind in _TEXT_ITEMS or (kind == "reasoning" and _is_whole(item))):
            self._input.add_unseen()
            self._read_parts(item.get("content"))

    def _read_update(self, item: Json) -> None:
        self._read_reasoning(item)
        update = self._names.of(item.get("tools"), "tools")
        for name in ("add", "replace"):
            self._read_tools(update.get(name))

    def _read_tools(self, tools: object) -> None:
        for tool in self._names.each(tools):
            kind = text(tool, "type")
            if kind in ("function", "custom"):
                self._read_marks(tool)
            elif kind == "namespace":
                self._read_tools(tool.get("tools"))
            elif self._is_run_by_client(kind, tool):
                self._input.add_hidden(BUILT_IN_TOOL_TOKENS)
            else:
                self._add_server_tool(kind, tool)

    def _add_server_tool(self, kind: str, tool: Json) -> None:
        if kind not in _SEARCHES:
            super()._add_server_tool(kind, tool)
        self._max_searches = self._search_limit(kind, self._fields, "max_tool_calls")

    def _is_run_by_client(self, kind: str, tool: Json) -> bool:
        if kind == "shell":
            return bool(self._names.of(tool.get("environment"), "environment").get("type", "local") == "local")
        return kind in _CLIENT_TOOLS or (kind == "tool_search" and tool.get("execution") == "client")


def _is_whole(reasoning: Json) -> bool:
    """Whether a reasoning item carries its own content. With only an id, the provider fills in what it has stored."""
    return bool(reasoning.get("encrypted_content") or not reasoning.get("id"))
