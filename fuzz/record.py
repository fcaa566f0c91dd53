"""The record: a change never verifies, damage is only ever `UnverifiedRecord`, and what is read can be stored again."""

import hmac
from contextlib import suppress
from dataclasses import replace
from functools import cache

from actors.budget.entries import (
    Booked,
    CeilingSet,
    Held,
    Opened,
    Released,
    Unpriced,
    WentMissing,
    WrittenOff,
    decode_entry,
)
from actors.budget.ledger import Ledger
from actors.budget.stored_ledger import CHECKPOINT_EVERY_ENTRIES, Chain, StoredLedger
from actors.codec import encode
from actors.context.briefing import Briefing
from actors.context.history import newest_first
from actors.context.transcript import Approved, Deferred, Summary, Transcript
from actors.errors import UnverifiedRecord
from actors.messages import Image, Prompt, Reply, ToolCall, ToolResult
from actors.metering.projection import Projection
from actors.usage import Usage
from orchestrator.record.items import decode_item, encode_item
from tests.providers import wire

_USAGE = Usage(10, 0, 0, 0, 5, 0)
_ENTRIES = [
    Opened(1, "root", None, 900, "month"),
    Opened(2, "child", "root", None),
    *(Held(3, request, "child", "owner", "model", "card", 50) for request in "abcde"),
    Booked(4, "a", Projection("card", 4, _USAGE, 20, 20, "digest", "seal")),
    Released(5, "b", 429),
    WentMissing(6, "c", "cut"),
    WrittenOff(7, "c", "signature"),
    Unpriced(8, "d", _USAGE, "tier"),
    CeilingSet(9, "root", 800),
]
_encoder = cache(wire.encoder_for)


class _Trust:
    def seal(self, content):
        return hmac.digest(b"key", content, "sha256").hex()

    def verify(self, content, seal):
        return self.seal(content) == seal


class _Store:
    def __init__(self, rows=(), parts=()):
        self.rows, self.parts = list(rows), dict(parts)

    def entries(self, tree, after_seq, limit):
        return self.rows[after_seq : after_seq + limit]

    def append_entries(self, tree, entries):
        self.rows += entries

    def checkpoint_part(self, tree, key):
        return self.parts.get(key)

    def save_checkpoint(self, tree, parts):
        self.parts |= parts


@cache
def _written():
    store, book = _Store(), StoredLedger("root", _Trust())
    book.begin(store, 0)
    for entry in _ENTRIES + _ENTRIES[-1:] * CHECKPOINT_EVERY_ENTRIES:
        book.write(entry)
    book.end(())
    return store


def entry_seeds():
    return [b"\n".join(map(encode, _ENTRIES))]


def check_entries(data):
    bodies = data.split(b"\n")
    rows = [replace(row, body=body) for row, body in zip(_written().rows, bodies, strict=False)]
    with suppress(UnverifiedRecord):
        for number, _ in enumerate(Chain("root", _Trust()).read_page(_Store(rows))):
            assert rows[number] == _written().rows[number]
    # With no key, as in `replay --no-trust`, any entry reaches the fold.
    ledger = Ledger()
    for body in bodies:
        with suppress(UnverifiedRecord):
            ledger.apply(entry := decode_entry(body))
            if isinstance(entry, Opened):
                ledger.statement(entry.account, entry.at_ms)
    with suppress(UnverifiedRecord):
        ledger.statement("child", 10)


def checkpoint_seeds():
    return [b"\n".join(part.body for _, part in sorted(_written().parts.items()))]


def _standing(store):
    book = StoredLedger("root", _Trust())
    book.begin(store, len(store.rows))
    return book.ledger.statement("child", 10), book.ledger.holds, book.ledger.loss("c"), book.ledger.loss("d")


def check_checkpoint(data):
    true = _written()
    changed = zip(sorted(true.parts.items()), data.split(b"\n"), strict=False)
    parts = true.parts | {key: replace(part, body=body) for (key, part), body in changed}
    with suppress(UnverifiedRecord):
        assert _standing(_Store(true.rows, parts)) == _standing(true)
        assert parts == true.parts


def transcript_seeds():
    calls = (ToolCall("a", "find", "{}"), ToolCall("b", "find", '{"x": 1}'))
    items = [Briefing(), Prompt("Go.", (Image("image/png", "AAAA"),)), Reply("On it.", calls, usage=_USAGE)]
    items += [Deferred("a", "approval"), Approved("a"), ToolResult("a", "find", "1"), ToolResult("b", "find", "2")]
    return [b"\n".join(map(encode_item, [*items, Summary("Summary.", 2, "workspace", True), Reply("Done.")]))]


def check_transcript(data):
    transcript = Transcript()
    for body in data.split(b"\n"):
        with suppress(UnverifiedRecord):
            transcript.apply(decode_item(body))
    messages = [node.message for node in newest_first(transcript.history)][::-1]
    for model in wire.MODELS.values():
        wire.body_of(_encoder(model), *messages)
