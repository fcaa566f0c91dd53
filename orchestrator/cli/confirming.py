"""Asking before a change that can't be undone."""

import argparse
import sys

import anyio

from actors.errors import UsageError
from orchestrator.cli.output import note


def add_yes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", "-y", action="store_true", help="don't ask")


def confirmed(question: str, yes: bool) -> bool:
    if not yes:
        _ask(question)
    return yes or _agrees()


async def confirmed_async(question: str, yes: bool) -> bool:
    """`confirmed`, leaving the event loop free to take Ctrl-C."""
    if not yes:
        _ask(question)
        await anyio.wait_readable(sys.stdin.fileno())  # A terminal is readable once it has a whole line.
    return yes or _agrees()


def _ask(question: str) -> None:
    if not sys.stdin.isatty():
        raise UsageError("Nothing was changed, as there is no terminal to ask on. To go ahead, add --yes.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)


def _agrees() -> bool:
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    note("Nothing was changed.")
    return False
