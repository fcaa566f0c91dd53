"""The SQLite connections that a forked process has inherited, which it must neither use nor carelessly close.

SQLite keeps in memory which locks its process holds, and a fork copies that note without the locks. A new connection
in the child would trust the note, take no lock, and lose its writes when the parent closes. Closing an inherited
connection can roll back the parent's transaction in shared memory, or delete a log that others have written since.
"""

import os
import sqlite3
import threading
from dataclasses import dataclass, field
from pathlib import Path

from actors.errors import RecordError
from orchestrator.record.process_locks import ProcessLocks
from orchestrator.record.threads import RecordThreads


@dataclass(slots=True)
class Opened:
    """One open record's connections, and what tells whether they are in use."""

    path: Path
    locks: ProcessLocks
    threads: RecordThreads
    connections: list[sqlite3.Connection] = field(default_factory=list)


OPEN: dict[object, Opened] = {}
_inherited: list[Opened] = []
_closing = threading.Lock()


def close_inherited(path: Path) -> None:
    """Call before connecting. It is safe if they were idle, while the parent's lock keeps SQLite from tidying up."""
    with _closing:
        for opened in [each for each in _inherited if each.path == path]:
            if opened.threads.is_busy or not opened.locks.is_held():
                raise RecordError(
                    f"This process was forked while its parent used the record at {path}, so SQLite can't open that "
                    'safely here. Start it with multiprocessing.get_context("spawn"), or before the orchestrator opens.'
                )
            for connection in opened.connections:
                connection.close()
            _inherited.remove(opened)


def _inherit() -> None:
    global _closing
    _closing = threading.Lock()
    if OPEN:
        import ctypes

        for opened in OPEN.values():
            # A reference that is never dropped, so that not even the interpreter's exit closes the connections.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(opened))
            _inherited.append(opened)
        OPEN.clear()


os.register_at_fork(after_in_child=_inherit)
