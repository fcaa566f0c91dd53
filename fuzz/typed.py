"""Text that people and models write: only the documented error is raised, and how it is wrapped changes nothing."""

import io
import json
from dataclasses import dataclass

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.jobs.lines import read_lines
from orchestrator.running.output import InvalidOutput, output_type
from orchestrator.serialise import to_json
from orchestrator.sources.front_matter import split_front_matter
from orchestrator.sources.imports import find_imports
from orchestrator.sources.repository import Unreadable


@dataclass
class _Finding:
    line: int
    weight: float
    notes: list[str]


_SCHEMA = {
    "type": "object",
    "required": ["line"],
    "properties": {"line": {"type": "integer"}, "weight": {"multipleOf": 0.5}, "notes": {"uniqueItems": True}},
}


def _outcome(error, read, *arguments):
    try:
        return read(*arguments)
    except error as raised:
        clean_text(str(raised)).encode()
        return None


def front_matter_seeds():
    yield b"---\nname: pdf\ndescription: Use when: it's a PDF\nargument-hint: [a] [b]\n---\nBody\n"
    yield b'---\nx: &a "one\\u00e9"\nName: *a\ndescription: >\n  Two\n  lines\nmetadata:\n  - {a: [1]}\n---\n'


def check_front_matter(data):
    text = data.decode(errors="replace")
    if read := _outcome(Unreadable, split_front_matter, text):
        fields, body = read
        to_json(fields)
        assert text.strip().endswith(body)
        assert split_front_matter(f"{text}\n---\nname: other\n---\n")[0] == fields


def import_seeds():
    return [b"See @docs/a.md, (@./b\\ c.md#top) me@example.org `@no.md`\n```sh\n@no.md\n```\n- @~/d.md\n"]


def check_imports(data):
    text = data.decode(errors="replace")
    paths = find_imports(text)
    assert all(paths) and len(set(paths)) == len(paths) <= text.count("@")
    fence = "`" * (text.count("`") + 3)
    if len(fence) < 200:
        assert find_imports(f"{fence}\n{text}\n{fence}\n@last.md") == ["last.md"]


def output_seeds():
    answer = b'{"line": 7, "weight": 0.5, "notes": ["a]", "b"]}'
    return [answer, b"See [1]:\n```json\n%b\n```\nDone." % answer, b"It is %b, I think." % answer]


def check_output(data):
    text = data.decode(errors="replace")
    for kind in (output_type(_Finding), output_type(_SCHEMA)):
        if (value := _outcome(InvalidOutput, kind.parse, text)) is not None:
            stored = to_json(value).decode()
            assert kind.parse(stored) == kind.parse(f"Here it is:\n```json\n{stored}\n```") == value


def line_seeds():
    yield b'{"id": 1.0, "prompt": "One \\u00e9"}\n\n{"ID": "b", "prompt": "Two", "more": [1e3, {"a": null}]}\n'
    yield b'"Just a prompt"\n"Just a prompt"\n'


def _items(data, template, key):
    return list(read_lines(io.BufferedReader(io.BytesIO(data)), "items.jsonl", template, key))


def check_lines(data):
    for template, key in ((None, None), ("Do {prompt}", "id"), ("Look:", None)):
        if items := _outcome(UsageError, _items, data, template, key):
            assert len(dict(items)) == len(items)
            "".join(dict(items)).encode()
            if json.detect_encoding(data) == "utf-8":
                assert _items(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), template, key) == items
