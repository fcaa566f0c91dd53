"""Asking before a change that can't be undone."""

import sys

import anyio

from actors.errors import UsageError
from orchestrator.cli.output import note


async def confirmed(question: str, yes: bool) -> bool:
    if yes:
        return True
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError("Nothing was changed, as there is no terminal to ask on. To go ahead, add --yes.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    await anyio.wait_readable(sys.stdin.fileno())  # A terminal is readable once it has a whole line.
    if sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes"):
        return True
    note("Nothing was changed.")
    return False
