"""Reads a Messages request."""

import re
from collections import Counter

from actors.ports import Route
from orchestrator.gateway.bodies.body import BUILT_IN_TOOL_TOKENS, Body
from orchestrator.gateway.bodies.fields import Fields, text, whole_number
from orchestrator.gateway.bodies.refusals import quoted, unbounded
from orchestrator.gateway.bodies.routers import ROUTER_FIELDS, refuse_routing
from orchestrator.providers.wire_json import Json, dump_large

_UNBOUNDED = {
    "mcp_servers": "the tools of an MCP server that the provider calls",
    "container": "a container at the provider",
    "compaction": "compaction at the provider",
}
_CLIENT_TOOL = re.compile(r"(?:bash|text_editor|computer|memory|wait|(?P<set>(?:browser|computer)_toolset))_\d{8}")
_PLAIN_SEARCH = "web_search_20250305"
# Unless they are called directly, these filter their results by running code, which has no limit.
_FILTERING_SEARCHES = ("web_search_20260209", "web_search_20260318")
_TOOLSET_TOKENS = 16_384
_FREE_EDITS = ("clear_tool_uses_", "clear_thinking_")
# All that these hold is text, and in the body.
_TEXT_BLOCKS = frozenset(
    {"text", "tool_use", "thinking", "redacted_thinking", "browser_state", "tool_removal", "fallback"}
    | {"server_tool_use", "mcp_tool_use", "web_search_tool_result"}
)


class MessagesBody(Body):
    """The body of a Messages request."""

    _names = Fields(
        "model max_tokens messages system tools stream service_tier speed inference_geo thinking budget_tokens "
        "context_management edits thread resumption token cache_control ttl type role content source "
        f"media_type data tool definition name tool_name tool_changes max_uses allowed_callers "
        f"{' '.join(_UNBOUNDED)} {ROUTER_FIELDS}",
        unread="text id input tool_use_id is_error signature description input_schema",
    )

    def _read(self, fields: Json) -> None:
        names = self._names
        self._tools: dict[str, Json] = {}
        self._references: Counter[str] = Counter()
        self._cap = whole_number(fields, "max_tokens", 0)  # With 0, the request only fills the cache.
        self._set_thinking(whole_number(names.of(fields.get("thinking"), "thinking"), "budget_tokens", 0))
        self._refuse_any(fields, _UNBOUNDED)
        refuse_routing(names, fields, self.model)
        self._read_tier(fields)
        for name in ("speed", "inference_geo"):
            self._needs.add_option(name, text(fields, name))
        self._read_state(fields)
        self._read_mark(fields)
        for tool in names.each(fields.get("tools")):
            self._read_tool(tool)
        self._read_blocks(fields.get("system"))
        for message in names.each(fields.get("messages")):
            self._read_blocks(message.get("content"))
        for name, references in self._references.items():  # The provider writes the definition out at each.
            self._input.add_hidden(references * len(dump_large(self._tools.get(name))))

    def _changes(self, route: Route, cap: int) -> Json:
        if budget := self._lowered_thinking(cap):
            return {"max_tokens": cap, "thinking": {"budget_tokens": budget}}
        return {} if cap == self._cap else {"max_tokens": cap}

    def _read_state(self, fields: Json) -> None:
        names = self._names
        for edit in names.each(names.of(fields.get("context_management"), "context_management").get("edits")):
            if not (kind := text(edit, "type")).startswith(_FREE_EDITS):
                raise unbounded(f"compaction at the provider (the edit {quoted(kind)} in context_management)")
        continues_thread = names.of(fields.get("thread"), "thread").get("type", "create") != "create"
        if continues_thread or names.of(fields.get("resumption"), "resumption").get("token"):
            self._input.add_unseen()

    def _read_tool(self, tool: Json) -> None:
        self._read_mark(tool)
        self._tools[text(tool, "name")] = tool
        if (kind := text(tool, "type")) in ("", "custom"):
            return
        if known := _CLIENT_TOOL.fullmatch(kind):
            self._input.add_hidden(_TOOLSET_TOKENS if known["set"] else BUILT_IN_TOOL_TOKENS)
        else:
            self._add_server_tool(kind, tool)

    def _add_server_tool(self, kind: str, tool: Json) -> None:
        if kind != _PLAIN_SEARCH and kind not in _FILTERING_SEARCHES:
            super()._add_server_tool(kind, tool)
        callers = tool.get("allowed_callers")
        if callers != ["direct"] and (callers or kind != _PLAIN_SEARCH):
            raise unbounded(f"the code that may call {quoted(kind)}", 'Set its allowed_callers to ["direct"].')
        self._max_searches = self._search_limit(kind, tool, "max_uses", self._max_searches)

    def _read_blocks(self, content: object) -> None:
        for block in self._names.each(content):
            if "cache_control" in block:
                self._read_mark(block)
            kind = text(block, "type")
            if kind in ("tool_result", "mcp_tool_result", "search_result"):
                self._read_blocks(block.get("content"))
            elif kind not in _TEXT_BLOCKS:
                self._read_other_block(kind, block)

    def _read_other_block(self, kind: str, block: Json) -> None:
        if kind in ("image", "document"):
            self._read_source(kind, self._names.of(block.get("source"), "source"))
        elif kind == "tool_reference":
            self._references[text(block, "tool_name")] += 1
        elif kind == "tool_addition":
            added = self._names.of(block.get("tool"), "tool")
            if "definition" in added:
                self._read_tool(self._names.of(added["definition"], "definition"))
            else:
                self._references[text(added, "name")] += 1
        elif kind == "container_upload":
            raise unbounded("a container at the provider (a container_upload block)")
        else:
            self._input.add_unseen()
            # What the provider wrote earlier may hold marks and tools of its own.
            self._read_blocks(block.get("content"))
            self._read_blocks(block.get("tool_changes"))

    def _read_source(self, kind: str, source: Json) -> None:
        match kind, text(source, "type"):
            case "image", "base64":
                self._input.add_image(text(source, "media_type"), text(source, "data"))
            case "image", _:
                self._input.add_image_url("")
            case _, "content":
                self._read_blocks(source.get("content"))
            case _, "base64" | "text":  # For citations, plain text is cut into sentences, each with its own markup.
                self._input.add_document()
            case _:
                self._input.add_unseen()

    def _read_mark(self, holder: Json) -> None:
        if (mark := holder.get("cache_control")) is None:
            return
        self._needs.writes_cache = True
        ttl = text(self._names.of(mark, "cache_control"), "ttl")
        if ttl == "1h":
            self._needs.writes_long_cache = True
        elif ttl not in ("", "5m"):
            self._needs.add_cache_life(ttl)
