"""A session's transcript in memory, kept in step with the items that the record has for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile

from actors.context.history import History, messages_of, newest_first
from actors.context.transcript import LastWord, LeftOut, Summary, Transcript, TranscriptItem
from actors.errors import UnverifiedRecord
from actors.messages import Message, Prompt, Reply
from orchestrator.record import sessions
from orchestrator.record.items import decode_item
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql


@dataclass(slots=True)
class Journal:
    """A session's transcript in memory, and how much of the record it has read.

    `length` is of the session's own items, and the flags leave out the first `given_length`, which its caller gave.
    `shared` is the history that it was forked with. Once the record's count of `erasures` is another, part of this
    history is gone, and it must be loaded again. `stored_bytes` is the size of all the items that it has read.
    """

    transcript: Transcript = field(default_factory=Transcript)
    shared: History | None = None
    length: int = 0
    prompted: bool = False
    summarised: bool = False
    reply_position: int = -1
    erasures: int = 0
    given_length: int = 0
    stored_bytes: int = 0

    def absorb(self, position: int, item: TranscriptItem) -> None:
        """Apply an item, unless it is a repeat: it may arrive from the run that wrote it and from the record."""
        if position > self.length:
            raise UnverifiedRecord(f"item {self.length} of the transcript is missing")
        if position == self.length:
            self.transcript.apply(item)
            self.length += 1
            if position < self.given_length:
                return
            if isinstance(item, Reply | LastWord):
                self.reply_position = position
            elif isinstance(item, Prompt):
                self.prompted = True
            elif isinstance(item, Summary):
                self.summarised = True

    def absorb_stored(self, stored: Iterable[tuple[int, bytes]]) -> None:
        for position, body in stored:
            if position >= self.length:
                self.absorb(position, decode_item(body))
                self.stored_bytes += len(body)

    def snapshot(self) -> "Journal":
        return replace(self, transcript=replace(self.transcript, call_states=dict(self.transcript.call_states)))

    def fork(self) -> "Journal":
        return Journal(self.snapshot().transcript, self.transcript.history, erasures=self.erasures)


def load_journal(sql: Sql, row: SessionRow, length: int = sessions.ALL_ITEMS) -> Journal:
    """Load a session's journal as it was when the session had `length` items of its own."""
    erasures, own = sessions.news(sql, row.id, 0, length)  # First: an erased session's history may be half gone.
    transcript = Transcript()
    for body in (inherited := sessions.inherited_items(sql, row)):
        transcript.apply(decode_item(body))
    journal = Journal(transcript, transcript.history, erasures=erasures, given_length=row.given_length)
    journal.stored_bytes = sum(map(len, inherited))
    journal.absorb_stored(own)
    return journal


def load_messages(sql: Sql, row: SessionRow, *, with_files: bool = True) -> list[Message]:
    """Every message as it was said, with what compaction replaced and the files that were left out.

    Unless they are read `with_files`, an image or a PDF has a reference in place of its content.
    """
    if sessions.is_erased(sql, row.id):
        return []
    transcript = Transcript()
    own = (body for _, body in sessions.items(sql, row.id, 0, with_files=with_files))
    for body in (*sessions.inherited_items(sql, row, with_files=with_files), *own):
        apply_as_said(transcript, decode_item(body))
    return messages_of(transcript.history)


def apply_as_said(transcript: Transcript, item: TranscriptItem) -> None:
    """Passes over the items that rewrite earlier messages, so the history only grows."""
    if not isinstance(item, Summary | LeftOut):
        transcript.apply(item)


def messages_added(transcript: Transcript, item: TranscriptItem) -> list[Message]:
    """Applies the item as it was said, and gives the messages that the history gains, oldest first."""
    before = transcript.history
    apply_as_said(transcript, item)
    return [node.message for node in takewhile(lambda node: node is not before, newest_first(transcript.history))][::-1]
