"""Erasing the notes that sessions saved. A note doesn't name its session, so they are found from the transcripts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from actors.context.briefing import Briefing
from actors.context.transcript import Exposed
from actors.errors import UnverifiedRecord
from actors.messages import Reply, ToolResult
from orchestrator.record import sessions
from orchestrator.record.items import decode_item
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.sources.memory import NOTES_FILE, SAVE_TOOL, SAVED_AS
from orchestrator.sources.notes import NoteFile, note_id
from orchestrator.tools.tool import ToolError

# For each file and note id: when the first of the sessions that saved the note began.
SavedNotes = dict[Path, dict[str, int]]


def erase_notes(sql: Sql, session_ids: Sequence[str], home: Path) -> None:
    """A note that is older than the session stays: the session only repeated what another had saved."""
    for path, notes in find_notes(sql, session_ids, home).items():
        NoteFile(path).delete_saved_since(notes, {})


def find_notes(sql: Sql, session_ids: Sequence[str], home: Path, known: SavedNotes | None = None) -> SavedNotes:
    """The notes that these sessions saved, together with those in `known`."""
    since_ms: SavedNotes = defaultdict(dict, known or {})
    for session_id in sessions.mentioning(sql, session_ids, f'"name":"{SAVE_TOOL}"'.encode()):
        row = sessions.find(sql, session_id)
        began_ms = row.created_at_us // 1_000
        for path, note in _saved_notes(sql, row, home / NOTES_FILE):
            since_ms[path][note] = min(began_ms, since_ms[path].get(note, began_ms))
    return since_ms


def _saved_notes(sql: Sql, row: SessionRow, default_path: Path) -> Iterator[tuple[Path, str]]:
    """The file and the id of each. A call with no result counts too, since it may have run."""
    from orchestrator.tools.schema import parse_arguments

    inherited: list[bytes] = []
    with suppress(UnverifiedRecord):  # Damage must not keep the rest from being erased.
        inherited = sessions.inherited_items(sql, row, with_files=False)
    path, scope = default_path, None
    own = [body for _, body in sessions.items(sql, row.id, 0, with_files=False)]
    for number, body in enumerate([*inherited, *own]):
        with suppress(UnverifiedRecord):
            item = decode_item(body)
            if isinstance(item, Briefing | Exposed) and item.notes:
                path, scope = Path(item.notes[0]), item.notes[1]
            elif number < len(inherited):
                continue
            elif isinstance(item, ToolResult) and item.name == SAVE_TOOL and item.text.startswith(SAVED_AS):
                yield path, item.text.removeprefix(SAVED_AS).rstrip(".")
            elif isinstance(item, Reply) and scope:
                for call in (call for call in item.calls if call.name == SAVE_TOOL):
                    with suppress(ToolError):
                        yield path, note_id(scope, str(parse_arguments(call.arguments).get("text")).strip())
