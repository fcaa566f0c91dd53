"""Writing to stdout and stderr: data on the first, everything else on the second."""

import argparse
import re
import sys

from orchestrator.serialise import to_json

# Control characters but tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def add_output_format(parser: argparse.ArgumentParser, *more: str) -> None:
    parser.add_argument("--output-format", choices=["text", "json", *more], default="text", type=str.lower)


def printable(text: str) -> str:
    """Text that can't move a cursor, retitle a window or write to a clipboard."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    sys.stdout.buffer.write(to_json(value) + b"\n")
    sys.stdout.buffer.flush()
