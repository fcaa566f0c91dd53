"""The SQLite file that holds notes. Every method blocks, and is safe beside other threads and processes."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from actors.errors import OrchestratorError, UsageError
from actors.messages import Tier
from orchestrator.sources.words import search_words, words

_APPLICATION_ID = 0x4F4D454D
_VERSION = 1
_BUSY_SECONDS = 30
_SCHEMA = (
    """CREATE TABLE notes (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL, scope TEXT NOT NULL, text TEXT NOT NULL, tier TEXT NOT NULL,
        saved_at_ms INTEGER NOT NULL, UNIQUE (scope, id))""",
    "CREATE VIRTUAL TABLE note_words USING fts5(scope, words, tokenize = 'porter unicode61 remove_diacritics 2')",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
_NOTE = "notes.id, notes.scope, notes.text, notes.tier, notes.saved_at_ms"
# Closing any descriptor of a file drops the process's locks on it, so no thread connects while another creates it.
_CREATING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Note:
    """One saved note."""

    id: str
    scope: str
    text: str
    tier: Tier
    saved_at_ms: int


@dataclass(frozen=True, slots=True)
class NoteFile:
    """A file of notes. Only saving creates the file. Where a scope may be None, that means every scope."""

    path: Path

    def save(self, scope: str, text: str, tier: Tier, max_notes: int, at_ms: int) -> Note:
        """Save a note. Saving the same text again gives the first note, unchanged."""
        note = Note(note_id(scope, text), scope, text, tier, at_ms)
        with self._transaction(write=True, create=True) as db:
            assert db
            if row := db.execute(f"SELECT {_NOTE} FROM notes WHERE scope = ? AND id = ?", (scope, note.id)).fetchone():
                return Note(*row)
            if db.execute("SELECT count(*) FROM notes WHERE scope = ?", (scope,)).fetchone()[0] >= max_notes:
                raise UsageError(f"Memory is full at {max_notes:,} notes. Make room with: orchestrator memory delete")
            number = db.execute(
                "INSERT INTO notes VALUES (NULL, ?, ?, ?, ?, ?)", (note.id, scope, text, tier, note.saved_at_ms)
            ).lastrowid
            db.execute(
                "INSERT INTO note_words (rowid, scope, words) VALUES (?, ?, ?)",
                (number, _digest(scope), " ".join(words(text))),
            )
        return note

    def search(self, scope: str, query: str, limit: int) -> list[Note]:
        """The best matches first and, among equals, the newest."""
        # A word holds no quotation mark, so nothing in a query is syntax.
        any_word = " OR ".join(f'"{word}"' for word in search_words(query))
        with self._transaction() as db:
            if not db or not any_word:
                return []
            rows = db.execute(
                f"""SELECT {_NOTE} FROM note_words CROSS JOIN notes ON notes.number = note_words.rowid
                    WHERE note_words MATCH ? AND notes.scope = ?
                    ORDER BY bm25(note_words, 0, 1), notes.number DESC LIMIT ?""",
                (f'scope: "{_digest(scope)}" AND words: ({any_word})', scope, limit),
            )
            return [Note(*row) for row in rows]

    def notes(self, scope: str | None) -> list[Note]:
        with self._transaction() as db:
            if not db:
                return []
            rows = db.execute(
                f"SELECT {_NOTE} FROM notes WHERE scope = coalesce(?, scope) ORDER BY number",
                (scope,),
            )
            return [Note(*row) for row in rows]

    def delete(self, scope: str | None, ids: Sequence[str] | None) -> int:
        """Erase the notes with these ids, or all of them, and count them. If an id is unknown, erase none."""
        with self._transaction(write=True) as db:
            rows = db.execute("SELECT id, number FROM notes WHERE scope = coalesce(?, scope)", (scope,)) if db else ()
            wanted = None if ids is None else {id.strip().lower() for id in ids}
            doomed = [(id, number) for id, number in rows if wanted is None or id in wanted]
            if unknown := sorted((wanted or set()) - {id for id, _ in doomed}):
                raise UsageError(f"No note has the id {unknown[0]!r}; none was deleted. See: orchestrator memory list")
            if db:
                _remove(db, [number for _, number in doomed])
            return len(doomed)

    def delete_saved_since(self, since_ms: Mapping[str, int], spared_ms: Mapping[str, int]) -> None:
        """Erase the notes with these ids, in any scope, but for one that was first saved before its given time.

        One that is in `spared_ms` stays instead, and counts as first saved no earlier than its time there.
        """
        with self._transaction(write=True) as db:
            if db:
                rows = db.execute("SELECT id, saved_at_ms, number FROM notes").fetchall()
                found = {number: id for id, at_ms, number in rows if id in since_ms and at_ms >= since_ms[id]}
                spared = [(spared_ms[id], number) for number, id in found.items() if id in spared_ms]
                db.executemany("UPDATE notes SET saved_at_ms = max(saved_at_ms, ?) WHERE number = ?", spared)
                _remove(db, [number for number, id in found.items() if id not in spared_ms])

    @contextmanager
    def _transaction(self, *, write: bool = False, create: bool = False) -> Iterator[sqlite3.Connection | None]:
        """A transaction, or None if nothing has been saved yet. There is no write-ahead log, which would keep deleted
        text."""
        try:
            with _CREATING:
                if create and not self.path.exists():
                    self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self.path.touch(mode=0o600)
                exists = self.path.exists()
            if not exists:
                yield None
                return
            with closing(sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db if self._has_tables(db, create) else None
                db.execute("COMMIT")
                if db.total_changes and not create:  # A deleted note may have left a copy when it moved between pages.
                    db.execute("VACUUM")
        except (sqlite3.Error, OSError) as error:
            raise OrchestratorError(f"The memory file {self.path} can't be used: {error}.") from None

    def _has_tables(self, db: sqlite3.Connection, create: bool) -> bool:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in _SCHEMA if create else ():
                db.execute(statement)
            return create
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise UsageError(f"{self.path} is not a memory file. Give memory a path of its own.")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) != _VERSION:
            raise UsageError(f"{self.path} has format {version}, and this orchestrator reads {_VERSION}. Upgrade it.")
        return True


def note_id(scope: str, text: str) -> str:
    return _digest(f"{scope}\0{text}")[:12]


def _remove(db: sqlite3.Connection, numbers: Sequence[int]) -> None:
    if rows := [(number,) for number in numbers]:
        db.executemany("DELETE FROM notes WHERE number = ?", rows)
        db.executemany("DELETE FROM note_words WHERE rowid = ?", rows)
        # The index only marks words as deleted, so they would stay in the file.
        db.execute("INSERT INTO note_words (note_words) VALUES ('rebuild')")


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
