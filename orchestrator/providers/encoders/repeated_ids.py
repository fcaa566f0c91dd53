"""Some servers number their calls afresh on each turn, and others refuse a history in which an id comes twice."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from orchestrator.providers.wire_json import Json

COMPLAINT = re.compile(r"ids must be unique|duplicate.{0,30}call[_ ]id", re.IGNORECASE)

_ID_CHARACTERS = 9  # Mistral takes no other length.


def with_distinct_ids(messages: Sequence[bytes]) -> Iterator[bytes]:
    """Give repeated call ids new ones. Each depends only on earlier messages, so the request's prefix stays the
    same."""
    calls: Counter[str] = Counter()
    for message in messages:
        values, changed = json.loads(b"[%b]" % message), False
        for holder, field, is_call in _ids(values):
            call_id = holder[field]
            calls[call_id] += is_call
            if calls[call_id] > 1:
                holder[field] = hashlib.sha256(f"{calls[call_id]} {call_id}".encode()).hexdigest()[:_ID_CHARACTERS]
                changed = True
        yield json.dumps(values, separators=(",", ":"))[1:-1].encode() if changed else message


def _ids(values: list[Json]) -> Iterator[tuple[Json, str, bool]]:
    """Where each id stands, and whether it is a call's or a result's, in Messages, Chat Completions or Responses."""
    for value in values:
        for block in value["content"] if isinstance(value.get("content"), list) else ():
            if block.get("type") == "tool_use":
                yield block, "id", True
            elif block.get("type") == "tool_result":
                yield block, "tool_use_id", False
        for call in value.get("tool_calls", ()):
            yield call, "id", True
        if "tool_call_id" in value:
            yield value, "tool_call_id", False
        elif "call_id" in value:
            yield value, "call_id", value["type"] == "function_call"
