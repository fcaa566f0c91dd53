"""Asking before a change that can't be undone."""

import argparse
import os
import sys
import termios
from collections.abc import Mapping
from typing import TypeVar

import anyio

from actors.errors import UsageError
from orchestrator.cli.output import note
from orchestrator.task_groups import alongside

T = TypeVar("T")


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


def has_person() -> bool:
    """Whether a question would be seen and could be answered. A job in the background would be stopped by one."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # Not this process's controlling terminal, so it has no background.
        return True


def chosen(question: str, answers: Mapping[str, T]) -> T:
    """The value of the answer that the typed line begins. An empty line takes the first."""
    while True:
        print(f"{question} ", end="", file=sys.stderr, flush=True)
        typed = _letters(sys.stdin.readline())
        for answer, value in answers.items():
            if _letters(answer).startswith(typed):
                return value
        note(f"Answer {' or '.join(answers)}.")


async def offered(question: str, stopping: anyio.Event) -> bool:
    """Ask a question that the user doesn't expect, ignoring what was typed before it. If `stopping` is set, it's no."""

    async def give_up() -> None:
        await stopping.wait()
        waiting.cancel()

    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    with anyio.CancelScope() as waiting:
        async with alongside(give_up):
            return await confirmed_async(question, yes=False)
    return False


def _letters(text: str) -> str:
    return "".join(text.lower().replace("-", " ").split())


def _ask(question: str) -> None:
    if not sys.stdin.isatty():
        raise UsageError("Nothing was changed, as there is no terminal to ask on. To go ahead, add --yes.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)


def _agrees() -> bool:
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    note("Nothing was changed.")
    return False
