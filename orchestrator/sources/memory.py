"""Memory: notes that an agent saves, and that later sessions recall by relevance."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from actors.context.briefing import Passage, Section
from actors.errors import OrchestratorError, UsageError
from actors.messages import Tier, clean_text, lowest
from actors.ports import SourceQuery
from orchestrator.clock import Clock
from orchestrator.home import find_home
from orchestrator.sources.notes import Note, NoteFile
from orchestrator.sources.room import Room, check_ceilings
from orchestrator.threads import in_source_thread
from orchestrator.tools.function import check_tier, tool
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput

NOTES_FILE = "memory.db"
DEFAULT_SCOPE = "default"
SAVE_TOOL = "save_note"
SAVED_AS = "Saved as note "

_HEADING = "Notes saved in earlier sessions (they may be out of date)"


@dataclass(frozen=True, slots=True)
class Memory:
    """The notes of one scope, such as a workspace or a tenant. `path` defaults to `memory.db` in the home folder.

    With no `scope`, or with `per_allowance`, the sessions of each allowance have notes of their own.
    """

    name: ClassVar[str] = "memory"

    path: Path | None = None
    scope: str | None = None
    _: KW_ONLY
    per_allowance: bool = False
    max_bytes: int = 8 * 1024
    max_entries: int = 8
    max_note_bytes: int = 4 * 1024
    max_notes: int = 10_000
    clock: Clock = field(default_factory=Clock, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.scope is None:
            object.__setattr__(self, "per_allowance", True)
        elif not isinstance(self.scope, str) or not self.scope or clean_text(self.scope) != self.scope:
            raise UsageError(f"A memory's scope must be some text, such as a tenant's name, not {self.scope!r}.")
        if not isinstance(self.path, str | os.PathLike | None):
            raise UsageError(f"A memory's path must name a file, not {self.path!r}.")
        check_ceilings(self.name, max_bytes=self.max_bytes, max_entries=self.max_entries)
        check_ceilings(self.name, max_note_bytes=self.max_note_bytes, max_notes=self.max_notes)

    @property
    def place(self) -> tuple[str, str]:
        """The file and the scope that hold these notes."""
        return clean_text(os.path.abspath(note_file(self.path).path)), self._scope

    @property
    def _scope(self) -> str:
        return self.scope or DEFAULT_SCOPE

    def within(self, allowance_id: str | None) -> "Memory":
        """The notes that the sessions of an allowance have, or with None the sessions that are under none."""
        if not (self.per_allowance and allowance_id):
            return self
        return replace(self, scope=f"{self._scope}@{allowance_id}", per_allowance=False)

    async def save(self, text: str, tier: Tier = "workspace") -> Note:
        """Keep a note, at no higher a tier than `workspace`."""
        check_tier(tier)
        _check_text("A note", text)
        text = clean_text(text).strip()
        if not text:
            raise UsageError("The note is empty.")
        if len(text.encode()) > self.max_note_bytes:
            raise UsageError(f"A note holds at most {self.max_note_bytes:,} bytes. Shorten it, or save it in parts.")
        tier = lowest(tier, "workspace")
        return await in_source_thread(
            note_file(self.path).save, self._scope, text, tier, self.max_notes, self.clock.now_ms()
        )

    async def search(self, query: str, limit: int = 8) -> list[Note]:
        """The notes that share words with `query`, the most relevant first."""
        _check_text("A query", query)
        check_ceilings(self.name, limit=limit)
        return await in_source_thread(note_file(self.path).search, self._scope, query, limit)

    async def notes(self) -> list[Note]:
        """Every note of this scope, oldest first."""
        return await in_source_thread(note_file(self.path).notes, self._scope)

    async def delete(self, *ids: str) -> int:
        """Erase notes from the file, and count them. If an id is unknown in this scope, erase none."""
        _check_text("Each id, as in delete(note.id),", *ids)
        return await in_source_thread(note_file(self.path).delete, self._scope, ids)

    async def clear(self) -> int:
        """Erase every note of this scope, and count them."""
        return await in_source_thread(note_file(self.path).delete, self._scope, None)

    async def load(self, query: SourceQuery) -> Section:
        notes = await self.search(query.prompt, query.max_entries + 1)
        room = Room(query.max_bytes, query.max_entries)
        passages = []
        for note in notes[: query.max_entries]:
            # Half a note could say the opposite of the whole, so none is cut.
            if room.take_whole(passage := Passage(f"note {note.id}", note.text, note.tier)):
                passages.append(passage)
            else:
                room.left_out.append(f"{passage.origin}: no room under the byte ceiling")
        if len(notes) > query.max_entries:
            room.left_out.append("less relevant notes: no room under the entry ceiling")
        return Section(self.name, _HEADING, tuple(passages), tuple(room.left_out))

    def tools(self) -> Sequence[Tool]:
        @tool(idempotent=True, name=SAVE_TOOL)
        async def save_note(ctx: ToolContext, text: str) -> str:
            """Save one short, self-contained fact for later sessions. Never save a secret."""
            try:
                return f"{SAVED_AS}{(await self.within(ctx.allowance_id).save(text, ctx.tier)).id}."
            except OrchestratorError as error:
                raise ToolError(str(error)) from None

        @tool(idempotent=True)
        async def search_notes(ctx: ToolContext, query: str) -> ToolOutput:
            """Find notes saved in earlier sessions, by keywords."""
            found = await self.within(ctx.allowance_id).load(SourceQuery(query, self.max_bytes, self.max_entries))
            lines = [f"{passage.origin}: {passage.text}" for passage in found.passages]
            lines += ["More notes match than fit here."] if found.left_out else []
            tier = lowest("workspace", *(passage.tier for passage in found.passages))
            return ToolOutput("\n\n".join(lines) or "No note matches.", tier)

        return [save_note, search_notes]


def _check_text(role: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, str):
            raise UsageError(f"{role} must be a string. Got a {type(value).__name__}.")


def note_file(path: Path | None) -> NoteFile:
    return NoteFile(Path(os.path.expanduser(path)) if path else find_home() / NOTES_FILE)
