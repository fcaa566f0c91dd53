import io
import json
import re

import pytest

from orchestrator import UsageError
from orchestrator.jobs.lines import read_lines

CLEAN = '{"id": 1, "prompt": "café"}\n{"id": "b", "prompt": "two\u2028lines"}\n'


def read(data, template=None, key="id"):
    data = data.encode() if isinstance(data, str) else data
    return list(read_lines(io.BufferedReader(io.BytesIO(data)), "in.jsonl", template, key))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.rstrip("\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\ufeff"),
        "\n" + CLEAN.replace("\n", "  \n \n"),
        CLEAN.replace("é", "\\u00e9"),
        CLEAN.replace('"id"', '"ID"').replace('"prompt"', '"Prompt "'),
        CLEAN.replace("1,", "1.0,"),
        CLEAN.replace("1,", '" 1",'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert read(saved) == [("1", "café"), ("b", "two\u2028lines")]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"id": 2, "prompt": "x"', "not valid JSON"),
        (b'{"id": "1", "prompt": "x"}', "key '1' is also on line 1"),
        (b'{"prompt": "x"}', "no field 'id' (it has: prompt)"),
        (b'{"id": null, "prompt": "x"}', "can't be a key"),
        (b'{"id": 2, "text": "x"}', "no field 'prompt'"),
        (b'{"id": 2, "prompt": " "}', "prompt is empty"),
        (b'{"id": 2, "id": 3, "prompt": "x"}', "'id' twice"),
        (b'{"id": 2, "prompt": "caf\xe9"}', "not UTF-8"),
        (b'[{"id": 2}]', "array"),
        (b"null", "neither an object nor a string"),
        pytest.param(b'{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(line, complaint):
    with pytest.raises(UsageError, match=rf"^in.jsonl, line 3: .*{re.escape(complaint)}"):
        read(b'{"id": 1, "prompt": "x"}\n\n' + line)


def test_a_template_is_filled_once_and_other_braces_stay():
    line = '{"id": 12345678901234567890123, "body": "{id}", "price": 1.10}'
    assert read(line, 'Read {body} at {price}; keep {{body}} and {"a": 1}') == [
        ("12345678901234567890123", 'Read {id} at 1.10; keep {body} and {"a": 1}')
    ]


def test_a_prompt_with_no_field_is_followed_by_the_line_in_one_spelling():
    [(key, prompt)] = read('{"b":[1.50,null],"a":"\\u00e9"}', "Sort this.", None)
    assert prompt == 'Sort this.\n\n{"a": "é", "b": [1.50, null]}'
    assert read('{ "a": "é", "b": [1.50, null] }', "Another prompt.", None)[0][0] == key


@pytest.mark.parametrize(
    "name", ["Ticket Body", "2024", "Price ($)", "#", "e-mail: work", "問い合わせ 内容", "Who's it for?", "a/b, c"]
)
def test_a_fields_name_is_any_text_and_is_never_left_unfilled(name):
    template, line = f"{{Subject}}: {{{name}}}", json.dumps({"Subject": "Help", name: "It broke."})
    assert read(line, template, None)[0][1] == "Help: It broke."
    assert read(line, f"{{Subject}}: {{{{{name}}}}}", None)[0][1] == f"Help: {{{name}}}"
    with pytest.raises(UsageError, match=re.escape(f"line 2: It has no field {name!r}")):
        read(line + '\n{"Subject": "Help"}', template, None)


@pytest.mark.parametrize(
    "heading", ["re\u0301sume\u0301 text", "RÉSUMÉ\u00a0text ", "Résumé\ntext", "\ufeffrésumé text"]
)
def test_a_heading_is_found_however_a_spreadsheet_wrote_it(heading):
    assert read(json.dumps({heading: "x"}), "Read { Résumé text }.", None)[0][1] == "Read x."


@pytest.mark.parametrize(
    "example",
    [
        '{"label": "bug", "more": {"a": [1]}}',
        '{\n  "label": "bug"\n}',
        "{'label': 'bug'}",
        '"{\\"label\\": 1}"',
        '{{"label": 1}}',
        "{} or { } or {...}",
        "if (a) {\n  return 1;\n}",
    ],
)
def test_an_example_of_json_or_code_stays_as_it_is(example):
    assert read('{"id": 7}', f'{example} {{"id": {{id}}}}')[0][1] == f'{example} {{"id": 7}}'
