"""`jobs submit --each`: its arguments, and opening the file that they name."""

import argparse
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from shlex import quote
from typing import cast

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.agent import check_count
from orchestrator.cli.output import note
from orchestrator.jobs.fields import KeyedPrompt, plain_name
from orchestrator.jobs.item_file import read_items
from orchestrator.jobs.spec import Reading
from orchestrator.jobs.tables.items import Area


def add_each_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--each", metavar="FILE", help="one item for each row of CSV, TSV or xlsx, or line of JSON; - reads stdin")
    add("--key", type=clean_text, metavar="FIELD", help="the column or field that tells items apart (default: all)")
    add("--files", type=clean_text, metavar="FIELD", help="the column or field with an item's own PDFs and images")
    add("--sheet", type=clean_text, metavar="NAME", help="the workbook's sheet, if several could have the items")
    add("--header-row", type=int, metavar="N", help="the row that names the columns, if that is not clear")
    add("--last-row", type=int, metavar="N", help="the last row that is an item, if totals or a footer follow")


def check_each_arguments(arguments: argparse.Namespace) -> None:
    check_count("--header-row", arguments.header_row)
    check_count("--last-row", arguments.last_row)
    if arguments.header_row and arguments.last_row and arguments.last_row <= arguments.header_row:
        raise UsageError("--last-row must be below --header-row. Give the number of the last row that is an item.")
    if arguments.each is not None:
        return
    if arguments.key is not None:
        raise UsageError("--key names a field of the lines of --each. To name the job, use --name.")
    if arguments.files is not None:
        raise UsageError("--files names a field of the lines of --each. To send a file, use --document or --image.")
    if arguments.sheet is not None or arguments.header_row or arguments.last_row:
        raise UsageError("--sheet, --header-row and --last-row say where a table is. Name its file with --each.")


def read_each(
    arguments: argparse.Namespace, prompt: str | None, before: Reading | None, stack: ExitStack, *, may_be_whole: bool
) -> tuple[Iterator[KeyedPrompt], Reading]:
    """The file's items, and how they are read. What is left out is as it was `before`, at the job's last submission.

    The numbers of rows are not kept, since the next export may have more rows, or no title.
    """
    if before and arguments.sheet and arguments.name is None:
        _check_same_sheet(arguments, before)
    before = before or Reading()
    reading = Reading(
        prompt or before.template,
        arguments.key or before.key_field,
        arguments.files or before.files_field,
        arguments.sheet or before.sheet,
    )
    area = Area(arguments.sheet, arguments.header_row, arguments.last_row)
    file = _open(arguments.each, stack)
    return read_items(file, arguments.each, reading, area, note, may_be_whole=may_be_whole), reading


def _check_same_sheet(arguments: argparse.Namespace, before: Reading) -> None:
    """Refuse a different sheet. A job is named after its file, so those rows would replace the ones with the same
    keys."""
    if plain_name(arguments.sheet) != plain_name(before.sheet or ""):
        name = quote(os.path.abspath(os.path.expanduser(arguments.each)))
        made = f"from the sheet {before.sheet!r}" if before.sheet else "with no --sheet"
        raise UsageError(
            f"This file has a job already, made {made}. To add this sheet to it, give --name {name}. "
            "For a separate job, give another --name."
        )


def _open(path: str, stack: ExitStack) -> io.BufferedReader:
    if path == "-":
        return cast(io.BufferedReader, sys.stdin.buffer)
    try:
        return stack.enter_context(open(os.path.expanduser(path), "rb"))
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Check --each.") from None
