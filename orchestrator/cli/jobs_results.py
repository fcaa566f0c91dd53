"""`orchestrator jobs results`: each item's result, as JSON or as a table for a spreadsheet."""

import argparse
import re
from collections.abc import AsyncIterator
from dataclasses import fields
from decimal import Decimal
from tempfile import TemporaryFile
from typing import IO, Any

import orjson

from orchestrator.cli.ids import find_job
from orchestrator.cli.output import note, say_csv, say_json, say_json_list
from orchestrator.cli.output_columns import MAX_COLUMNS, OutputColumns
from orchestrator.jobs.job import Item
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Result
from orchestrator.serialise import to_json

_RESULT_FIELDS = tuple(field.name for field in fields(Result))
_BEFORE_OUTPUT = ("position", "key", "state")
_AFTER_OUTPUT = (
    *("text", "reason", "message", "warnings"),
    *("cost_usd", "cost_status", "cost_reason", "known_usd", "upper_bound_usd", "session_id"),
)
# Excel's limit, in UTF-16 units. It reads the rest of a longer cell as more rows, where a formula could begin.
_MAX_CELL_UNITS = 32_767
_CUT = " [cut]"
_NEGATIVE = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]{1,6})?")


async def print_results(arguments: argparse.Namespace, orch: Orchestrator) -> int:
    items = orch.jobs.results(await find_job(orch, arguments.id))
    if arguments.output_format in ("text", "stream-json"):
        async for item in items:
            say_json(_line(item))
        return 0
    with TemporaryFile() as spool:
        await (_say_table if arguments.output_format == "csv" else _say_object)(items, spool)
    return 0


def _line(item: Item) -> dict[str, Any]:
    line: dict[str, Any] = {name: getattr(item, name) for name in _BEFORE_OUTPUT}
    return line | {name: item.result and getattr(item.result, name) for name in _RESULT_FIELDS}


async def _say_object(items: AsyncIterator[Item], spool: IO[bytes]) -> None:
    async for item in items:
        spool.write(to_json(_line(item)) + b"\n")
    spool.seek(0)
    say_json_list({}, "results", (orjson.Fragment(line[:-1]) for line in spool))


async def _say_table(items: AsyncIterator[Item], spool: IO[bytes]) -> None:
    """Print results as a table. The last item may bring a new column, so rows wait on disk until the header is
    known."""
    columns = OutputColumns()
    async for item in items:
        line = _line(item)
        columns.add(line["output"])
        line["warnings"] = "\n".join(line["warnings"] or ())
        if line["output"] is not None:  # The text is the same answer again.
            line["text"] = None
        before, after = ([line[name] for name in names] for names in (_BEFORE_OUTPUT, _AFTER_OUTPUT))
        amounts = [isinstance(cell, Decimal) for cell in after]
        spool.write(orjson.dumps([before, line["output"], after, amounts], default=str) + b"\n")
    spool.seek(0)
    names, cut = columns.name(taken=(*_BEFORE_OUTPUT, *_AFTER_OUTPUT)), 0

    def cell(value: object) -> object:
        nonlocal cut
        if isinstance(value, bool | list | dict):
            value = to_json(value).decode()
        if not isinstance(value, str):
            return value
        if (short := _shortened(value)) is not value:
            cut += 1
        # A `Decimal` field is stored as text, and its minus sign begins no formula.
        return Decimal(short) if _NEGATIVE.fullmatch(short) else short

    def row(before: list[object], output: object, after: list[Any], amounts: list[bool]) -> list[object]:
        after = [Decimal(value) if is_amount else value for value, is_amount in zip(after, amounts, strict=True)]
        return list(map(cell, (*before, *columns.values(output), *after)))

    header = [*_BEFORE_OUTPUT, *map(_shortened, names), *_AFTER_OUTPUT]
    say_csv(header, (row(*orjson.loads(line)) for line in spool), with_mark=True)
    if columns.are_folded:
        note(f"warning: The outputs have over {MAX_COLUMNS:,} fields, so objects are written as JSON, in one cell.")
    if cut:
        note(
            f"warning: A spreadsheet's cell holds {_MAX_CELL_UNITS:,} characters, so {cut:,} of these end in "
            f"{_CUT.strip()}. For the whole text, leave out --output-format."
        )


def _shortened(text: str) -> str:
    room = _MAX_CELL_UNITS - 1  # `say_csv` may add an apostrophe.
    if len(text) <= room // 2 or len(units := text.encode("utf-16-le")) <= 2 * room:
        return text
    return units[: 2 * (room - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
