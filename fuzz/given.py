"""What a program or a person hands in: histories, PDFs, times, tags and templates. Only `UsageError` is raised."""

import json
import zlib
from contextlib import suppress

import anyio

from actors.errors import UsageError
from orchestrator import read_document
from orchestrator.admin.retention import age_ms
from orchestrator.admin.selection import span_ms
from orchestrator.jobs.start_time import start_ms
from orchestrator.jobs.template import Template
from orchestrator.running.given_history import read_history
from orchestrator.tags import parse_tags
from orchestrator.testing.pdfs import pdf

_NOW_MS = 1_800_000_000_000
_PNG = "data:image/png;base64,iVBORw0KGgo="


def history_seeds():
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "Hi."}, {"type": "image_url", "image_url": {"url": _PNG}}]
    theirs = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "audio": {"transcript": "a"}},
        {"role": "tool", "tool_call_id": "1", "content": "Found."},
        {"role": "assistant", "content": "Done.", "function_call": {"name": "old", "arguments": {"b": [2]}}},
    ]
    found = {"searches": [{"query": "q", "urls": ["u"]}], "citations": [{"url": "u", "title": "t", "cited_text": "c"}]}
    ours = [
        {"kind": "prompt", "text": "Hi.", "tier": "workspace", "automatic": False, "images": []},
        {"kind": "reply", "text": "", "stop": "end", "calls": [{"id": 7, "name": "find", "arguments": "{}"}], **found},
        {"kind": "tool_results", "results": [{"call_id": 7, "name": "find", "text": "Found.", "pinned": True}]},
    ]
    return [json.dumps(each).encode() for each in (theirs, ours)]


def check_history(data):
    try:
        messages = json.loads(data)
    except (ValueError, RecursionError):
        return
    with suppress(UsageError):
        anyio.run(read_history, messages, "untrusted", "Be brief.").title.encode()


def pdf_seeds():
    packed = zlib.compress(b"<</Type /Page>> <</Type/Page>>")
    return [pdf("One.", "Two."), b"%PDF-1.7\n<</Type /ObjStm /Length 9>>\nstream\n" + packed + b"\nendstream\n%%EOF"]


def check_pdf(data):
    with suppress(UsageError):
        assert read_document(data).pages >= 1


def time_seeds():
    written = (
        "2027-03-31 14:30+02:00|2027-03|yesterday 9am|90m|3 days ago|in 1.5h, 2 min|monday at 22:00|30d|31 Mar 2027"
    )
    return written.encode().split(b"|")


def check_time(data):
    text = data.decode(errors="surrogateescape")
    with suppress(UsageError):
        first_ms, last_ms = span_ms(text, "--since", _NOW_MS)
        assert first_ms <= last_ms
    with suppress(UsageError):
        assert isinstance(start_ms(text, _NOW_MS, "--not-before"), int)
    with suppress(UsageError):
        assert age_ms(text) > 0


def word_seeds():
    return [b"feature=search\n team = a b ", b'Answer {Ticket text} as {"id": {{id}}}, {...} or {\ncode}']


def check_words(data):
    """As tags, one to a line, and as a prompt's template."""
    text = data.decode(errors="surrogateescape")
    with suppress(UsageError):
        tags = parse_tags(text.split("\n"))
        assert parse_tags(f"{name}={value}" for name, value in tags.items()) == tags
    template = Template(text)
    filled = template.fill(lambda name: "{never filled again}")
    assert filled.count("{never filled again}") >= len(template.fields)
    assert "{{" in text or template.fill(lambda name: f"{{{name}}}") == text
