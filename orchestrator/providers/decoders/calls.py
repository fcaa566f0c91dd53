"""Assembles the model's tool calls from what a server sent, which comes in pieces and may repeat."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import orjson

from actors.messages import ToolCall, clean_text
from orchestrator.providers.decoders.limits import Limits
from orchestrator.providers.wire_json import Json, dump, is_object

_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder()


@dataclass(slots=True, eq=False)
class RawCall:
    """One telling of a call. `source` is the protocol's own part for it, and `place` where in the reply that stood."""

    id: Any = ""
    name: Any = ""
    place: object = None
    pieces: list[str] = field(default_factory=list)
    source: Json = field(default_factory=dict)
    is_streamed: bool = False  # Its arguments came after its name, and not with it.
    is_restated: bool = False  # Its last piece came with its name or id, so may be all of the arguments again.

    def add(self, arguments: object) -> "RawCall":
        if text := arguments if isinstance(arguments, str) else dump(arguments).decode() if arguments else "":
            self.pieces.append(text)
        return self

    @property
    def arguments(self) -> str:
        """The call's arguments. Text that can't be read as one object is left as it came, for the model to be told
        so."""
        text = "".join(self.pieces)
        if is_object(text) or not text.strip():
            return text.strip() and text
        return _one_object(text) or self._last_telling() or text

    @property
    def awaits_a_value(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith((":", "[", ","))

    def _last_telling(self) -> str:
        """The last piece, if it is the whole of which the earlier ones were a start or a draft."""
        *earlier, last = self.pieces
        if not (earlier and is_object(last)):
            return ""
        starts = ("".join(earlier), earlier[-1]) if earlier[-1].startswith(earlier[0]) else ("".join(earlier),)
        if any(_squeezed(last).startswith(_squeezed(start)) for start in starts):
            return last
        # After a colon, an object is a value inside arguments that were cut short.
        return last if self.is_restated and not RawCall(pieces=earlier).awaits_a_value else ""


def distinct(told: Iterable[RawCall], limits: Limits) -> list[RawCall]:
    """Each call once, with its final arguments. Calls that share neither id nor place stay apart, however alike."""
    calls: list[RawCall] = []
    by_id: dict[str, RawCall] = {}
    by_place: dict[str, RawCall] = {}
    for call in told:
        if not (call.name or call.pieces or call.id):
            continue
        if not call.name:
            owner = by_id.get(str(call.id)) or (calls[-1] if calls and _goes_on(calls[-1], call) else None)
            if owner:
                owner.pieces += call.pieces
                continue
        earlier = by_id.get(str(call.id)) if call.id else None
        if earlier and earlier.name == call.name:
            limits.reread(earlier.pieces)
            if _absorbs(earlier, call):
                continue
        if (earlier := by_place.get(str(call.place))) and earlier.name == call.name:
            limits.reread(earlier.pieces)
            if _is_summary(earlier, call):
                continue
        calls.append(call)
        by_place[str(call.place)] = call
        if call.id:
            by_id[str(call.id)] = call
    return calls


def tool_calls(calls: Iterable[RawCall]) -> tuple[ToolCall, ...]:
    made: dict[str, ToolCall] = {}
    for call in calls:
        call_id = clean_text(str(call.id or ""))
        if not call_id or call_id in made:
            call_id = f"call_{os.urandom(12).hex()}"
        made[call_id] = ToolCall(call_id, clean_text(call.name or ""), clean_text(call.arguments) or "{}")
    return tuple(made.values())


def _goes_on(last: RawCall, nameless: RawCall) -> bool:
    """Whether a nameless call continues the last. Some servers send arguments under another index than the name."""
    is_closed = bool(last.pieces) and last.pieces[-1].rstrip().endswith("}")
    return not (is_closed and "".join(nameless.pieces).lstrip().startswith("{"))


def _absorbs(earlier: RawCall, later: RawCall) -> bool:
    """Take a later telling under the same id, unless it is another call from a server that has one id for all."""
    new = later.arguments
    if is_object(new) and is_object(old := earlier.arguments):
        is_revision = earlier.place == later.place or (earlier.is_streamed and not later.is_streamed)
        if not (is_revision or _same(old, "{}") or _same(old, new)):
            return False
        earlier.pieces = [old if _same(new, "{}") else new]
    elif later.pieces:
        earlier.pieces += [new] if is_object(new) else later.pieces
        earlier.is_restated = True
    earlier.source.update(later.source | earlier.source)
    return True


def _is_summary(earlier: RawCall, later: RawCall) -> bool:
    """Whether a call in the same place, with no id in common, only says again what has been said."""
    if not (later.id or later.pieces):
        return True
    is_other_form = (earlier.is_streamed and not later.is_streamed) or bool(earlier.id and not later.id)
    return is_other_form and _same(earlier.arguments, later.arguments)


def _one_object(text: str) -> str:
    """The object in text that holds it more than once, beside empty stand-ins, or encoded again as a string."""
    found, at = "{}", 0
    while (space := _SPACE.match(text, at)) and (start := space.end()) < len(text):
        try:
            value, at = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError):
            return ""
        part = value if isinstance(value, str) else text[start:at]
        if value is None or not part or _same(part, "{}"):
            continue
        if not is_object(part) or (found != "{}" and not _same(found, part)):
            return ""
        found = part
    return found


def _same(one: str, other: str) -> bool:
    return is_object(one) and is_object(other) and orjson.loads(one) == orjson.loads(other)


def _squeezed(text: str) -> str:
    return "".join(text.split())
