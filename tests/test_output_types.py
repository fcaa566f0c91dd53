import json
import threading
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from actors.errors import UsageError
from orchestrator.running.output import InvalidOutput, output_type, read_schema


@dataclass
class Finding:
    line: int
    note: str


class Score(BaseModel):
    points: int = Field(ge=0)
    findings: list[Finding]


NOTE = 'a } " ``` ['
ANSWER = json.dumps({"line": 3, "note": NOTE})
SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/item"}, "$defs": {"item": {"type": "integer"}}}


@pytest.mark.parametrize(
    "text",
    [
        ANSWER,
        f"\ufeff {ANSWER}\n",
        f"```json\n{ANSWER}\n```",
        f"Here it is:\r\n```JSON\r\n{ANSWER}\r\n```\r\nThat's all.",
        f"~~~\n{ANSWER}\n~~~",
        f"```json\n{ANSWER}```",
        f"```json\n{ANSWER}",
    ],
)
def test_an_answer_is_the_whole_reply_or_its_one_fenced_block(text):
    assert output_type(Finding).parse(text) == Finding(3, NOTE)


@pytest.mark.parametrize("kind", [list[int], SCHEMA])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("I can't say.", "not valid JSON"),
        ("[[1], [2", "not valid JSON"),
        ("[1,, [2]]", "not valid JSON"),
        ("[NaN]", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('[2, "x"]', "- 1: "),
        ("I found an SQL injection where args=[] is passed.", "not valid JSON"),
        ("The answer is [1].", "not valid JSON"),
        ("[] is what it returns, which is a bug.", "not valid JSON"),
        ("It is called with:\n```python\n[]\n```", "not marked as JSON"),
        ("A bug:\n```sql\nDROP\n```\nwith\n```json\n[]\n```", "more than one"),
        ("```json\n[1]\n```\n```json\n[2]\n```", "more than one"),
        ("```" + " " * 1_000_000 + "!", "not marked as JSON"),
        ("Either [1] or [2]", "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_or_ambiguous_answer_is_never_guessed_at(kind, text, cause):
    with pytest.raises(InvalidOutput, match=cause):
        output_type(kind).parse(text)


def test_a_misnamed_field_is_not_read_as_its_default():
    class Review(BaseModel):
        findings: list[str] = []

    for text in ('{"issues": ["SQL injection"]}', json.dumps(output_type(Review).schema)):
        with pytest.raises(InvalidOutput, match="Left out: findings"):
            output_type(Review).parse(text)
    assert output_type(Review).parse("{}") == Review()
    assert output_type(Review).parse('{"findings": ["a"], "mood": "sad"}') == Review(findings=["a"])


def test_every_misfit_is_listed_by_its_place():
    with pytest.raises(InvalidOutput, match=r"- points: .*\n- findings\.0\.note: "):
        output_type(Score).parse('{"points": -1, "findings": [{"line": 1}]}')


def test_scalars_and_schemas_give_plain_values():
    assert output_type(Literal["yes", "no"]).parse('```\n"no"\n```') == "no"
    assert output_type(int | None).parse("null") is None
    assert output_type(SCHEMA).parse(f"[{2**70}]") == [2**70]


def test_instruction_holds_the_schema_and_types_are_built_once():
    assert json.loads(output_type(Score).instruction.splitlines()[-1]) == output_type(Score).schema
    assert output_type(Score) is output_type(Score)
    assert output_type(SCHEMA) is output_type(dict(SCHEMA))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (threading.Event, "can't write"),
        (Finding(1, ""), "must be a type"),
        ("Finding", "must be a type"),
        ({"type": "text"}, "invalid at"),
        ({"name": "string"}, "constrains nothing"),
        ({"items": {"$ref": "#/$defs/gone"}}, "not inside it"),
        ({"items": {"$ref": "https://schemas.test/item.json"}}, "Nothing is fetched"),
    ],
)
def test_unusable_output_is_refused_before_any_request(kind, cause):
    with pytest.raises(UsageError, match=cause):
        output_type(kind)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_schema_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding, newline="\r\n")
    assert read_schema(tmp_path / "schema.json") == SCHEMA


@pytest.mark.parametrize(("content", "cause"), [(None, "Can't read"), ("", "line 1"), ("[]", "must hold")])
def test_bad_schema_file_names_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "schema.json").write_text(content)
    with pytest.raises(UsageError, match=cause):
        read_schema(tmp_path / "schema.json")
