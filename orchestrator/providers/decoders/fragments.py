"""Sorts the fragments of tool calls in a Chat Completions stream. Servers get index, id and name wrong in turn."""

from typing import Any

from orchestrator.providers.decoders.calls import RawCall
from orchestrator.providers.decoders.decoder import string
from orchestrator.providers.decoders.limits import Limits
from orchestrator.providers.wire_json import Json, dump, is_object


class Fragments:
    """The pieces of one reply's tool calls."""

    def __init__(self, limits: Limits) -> None:
        self.calls: list[RawCall] = []
        self._limits = limits
        self._by_index: dict[object, RawCall] = {}
        self._by_id: dict[str, RawCall] = {}

    def add(self, fragments: list[Json | None]) -> None:
        """Take the fragments of one event."""
        begun = len(self.calls)
        for position, fragment in enumerate(fragments):
            if fragment:
                # Calls that begin in one event are side by side, even under one index.
                self._add(fragment, position if len(self.calls) > begun else 0)

    def _add(self, fragment: Json, position: int) -> None:
        function, index = fragment.get("function") or {}, fragment.get("index")
        call_id, name, arguments = fragment.get("id"), function.get("name") or "", function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else dump(arguments).decode()
        call = self._by_index.get(index)
        if call and arguments and not (name or call_id or "extra_content" in fragment):  # As nearly all are.
            call.is_streamed, call.is_restated = True, False
            call.pieces.append(arguments)
            return
        name = string(name)
        if call and call_id and call_id != call.id and (known := self._by_id.get(str(call_id))):
            call = self._by_index[index] = known
        if call and name and call.name and name != call.name and _is_still_named(call, call_id):
            call.name = name = name if name.startswith(call.name) else call.name + name
        if call is None or (name and call.name and self._begins_another(call, call_id, name, arguments)):
            is_beside = call is not None or index is None
            call = self._by_index[index] = RawCall(place=(index, position if is_beside else 0))
            self.calls.append(self._limits.keep(call))
        elif arguments:
            call.is_streamed, call.is_restated = True, bool(name or call_id)
        if call_id and not call.id:
            call.id = self._limits.keep(call_id)
            self._by_id[str(call_id)] = call
        call.name = call.name or name
        if extra_content := fragment.get("extra_content"):
            call.source["extra_content"] = self._limits.keep(extra_content)
        if arguments:
            call.pieces.append(arguments)

    def _begins_another(self, call: RawCall, call_id: Any, name: str, arguments: str) -> bool:
        """Whether a fragment with a name is a new telling. Some servers put the name, or a new id, on every one."""
        if name != call.name:
            return True
        if (arguments and not arguments.lstrip().startswith("{")) or call.awaits_a_value:
            return False
        if call_id and call.id and call_id != call.id:
            return bool(call.pieces or not arguments)
        is_closed = bool(call.pieces) and call.pieces[-1].rstrip().endswith("}")
        return is_closed and is_object(self._limits.keep_text(self._limits.reread(call.pieces)))


def _is_still_named(call: RawCall, call_id: Any) -> bool:
    """Whether another name is the rest of this call's, from a server that streams names too."""
    return bool(call.id) and not call.pieces and call_id in (None, "", call.id) and len(call.name) < 128
