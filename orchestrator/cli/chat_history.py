"""What was typed in earlier chats. The text is read from the record, so erasing a session leaves no copy here."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from actors.errors import UnverifiedRecord
from actors.messages import Prompt
from orchestrator.errors import NotFound
from orchestrator.record import sessions
from orchestrator.record.sql import Database, Sql
from orchestrator.running.journal import load_messages

HISTORY_FILE = "chat_history"
RECALLED_SESSIONS = 20


class ChatHistory:
    """The prompts of earlier chats, for the editor to recall.

    The file has the ids of the sessions that were typed into, one a line.
    """

    def __init__(self, home: Path) -> None:
        self._path = home / HISTORY_FILE
        self._last: str | None = None

    def add(self, session_id: str) -> None:
        if session_id != self._last:
            self._last = session_id
            # A home folder that is full or absent must not cost the line that was just typed.
            with suppress(OSError), open(self._path, "a", opener=partial(os.open, mode=0o600)) as file:
                file.write(f"{session_id}\n")

    async def prompts(self, record: Database) -> list[str]:
        """The prompts that were typed in recent chats, oldest first."""
        try:
            newest_first = dict.fromkeys(reversed(self._path.read_text(errors="replace").split()))
        except OSError:
            return []
        return await record.read(partial(_typed, session_ids=list(newest_first)[:RECALLED_SESSIONS][::-1]))


def _typed(sql: Sql, session_ids: Sequence[str]) -> list[str]:
    typed = []
    for session_id in session_ids:
        with suppress(NotFound, UnverifiedRecord):
            typed += [
                message.text
                for message in load_messages(sql, sessions.find(sql, session_id))
                if isinstance(message, Prompt) and message.tier == "operator" and not message.automatic
            ]
    return list(dict.fromkeys(reversed(typed)))[::-1]
