"""The stored JSON changes only with a new format. For one, run: python -m tests.record.test_shapes"""

import json
from dataclasses import fields
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from actors.budget.checkpoint import Head, StoredPart
from actors.budget.entries import Entry
from actors.context.briefing import Briefing, Passage, Section
from actors.context.transcript import Approved, Deferred, Exposed, LastWord, LeftOut, Postponed, Summary
from actors.messages import Citation, Document, Image, Prompt, Reply, Search, ToolCall, ToolResult
from actors.usage import Usage
from orchestrator.jobs.spec import Spec
from orchestrator.record.api_keys import StoredKey
from orchestrator.record.items import StoredItem, decode_item, encode_item
from orchestrator.record.jobs.results import StoredResult
from orchestrator.record.run_rows import ChatTurn
from orchestrator.record.schema import FORMAT_VERSION

PINNED = Path(__file__).parents[1] / "stored" / f"shapes-{FORMAT_VERSION}.json"


def shapes():
    """Each stored type's fields. One that a reader can do without ends with a question mark."""
    schema = TypeAdapter(
        tuple[Entry, Head, StoredPart, StoredItem, StoredResult, Spec, StoredKey, ChatTurn]
    ).json_schema()
    return {
        name: " ".join(field + "?" * (field not in shape.get("required", ())) for field in shape["properties"])
        for name, shape in schema["$defs"].items()
    }


def test_the_stored_types_have_the_fields_of_the_current_format():
    assert shapes() == json.loads(PINNED.read_text())


@pytest.mark.parametrize(
    "item",
    [
        Prompt("Look.", (Image("image/png", "AAAA"),), "untrusted", True),
        Prompt(
            ["A", Document("application/pdf", "AAAA", "a.pdf", 3), "B", Image("image/png", "BBBB")],
            (),
            "untrusted",
            True,
        ),
        ToolResult(
            "1", "find", [Image("image/png", "BBBB"), Document("application/pdf", "AAAA")], True, "untrusted", True
        ),
        LeftOut(((0, 1, "Too large."), (2, 0, "Refused."))),
        LastWord("So far.", "untrusted"),
        Reply(
            "On it.",
            (ToolCall("1", "find", "{}"),),
            "paused",
            "[]",
            "route",
            Usage(1, 2, 4, 3, 6, 5),
            "d",
            7,
            "workspace",
            (Search("tides", ("https://example.com/a",)),),
            (Citation("https://example.com/a", "Tides", "Twice a day."),),
            ("delete",),
        ),
        ToolResult("1", "find", "Found.", True, "untrusted", True),
        Briefing(
            "sign",
            (Section("memory", "Notes", (Passage("n1", "Text.", "workspace"),), ("one",), 9),),
            ("a", "b"),
            "Be brief.",
        ),
        Summary("So far.", 2, "workspace", True),
        Exposed("untrusted", ("file", "scope"), (Citation("https://example.com/a", "Tides", "Twice."),)),
        Deferred("1", "w_1", "a_1"),
        Postponed("1", ("a_1", "a_2")),
        Approved("1", "a_1"),
    ],
    ids=lambda item: type(item).__name__,
)
def test_an_item_is_stored_with_every_field(item):
    assert all(getattr(item, field.name) != field.default for field in fields(item) if field.name != "kind")
    assert decode_item(encode_item(item)) == item


if __name__ == "__main__":
    PINNED.write_text(json.dumps(shapes(), indent=2) + "\n")
