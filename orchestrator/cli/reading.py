"""Which commands only read, and so need no right to write to the record or the home folder."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The commands that only read. One that has a function here only reads if the function accepts its arguments.
_READING: dict[str, Callable[[argparse.Namespace], bool] | None] = {
    "allowances list": None,
    "api-keys list": None,
    "approvals list": None,
    "context": None,
    "erase": lambda given: given.dry_run,
    "jobs list": None,
    "jobs results": None,
    "jobs show": None,
    "jobs watch": None,
    "reconcile": lambda given: not (given.write_off or given.not_billed) and given.input_tokens is None,
    "replay": None,
    "report": None,
    "sessions": None,
    "show": None,
    "spend": None,
    "waits": None,
}

reading_command: ContextVar[argparse.Namespace | None] = ContextVar("reading_command", default=None)


@contextmanager
def noting_if_it_reads(arguments: argparse.Namespace) -> Iterator[None]:
    """Around a command's handler. `arguments.command_name` is the command as it is typed, such as `jobs list`."""
    test = _READING.get(arguments.command_name)
    token = reading_command.set(
        arguments if arguments.command_name in _READING and (not test or test(arguments)) else None
    )
    try:
        yield
    finally:
        reading_command.reset(token)
