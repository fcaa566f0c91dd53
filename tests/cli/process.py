"""The real command, as a process of its own."""

import atexit
import json
import os
import pty
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cache
from pathlib import Path

from tests.steady import MIDDAY

COMMAND = [sys.executable, "-m", "orchestrator"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}


# Python and the C library read such variables as a process starts.
_READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ")
_HERE = Path(__file__).parent
_warming = threading.Lock()


def _read_at_start(variables):
    return frozenset(item for item in variables.items() if item[0].startswith(_READ_AT_START))


_USUAL = _read_at_start(os.environ)
_AT_MIDDAY = _read_at_start(os.environ | {"PYTHONPATH": MIDDAY})


@cache
def _warm_command(variables):
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    address = f"{folder.name}/socket"
    pipes = PIPES | {"stdin": subprocess.PIPE, "env": dict(variables) | {"PATH": os.defpath}}
    warm = subprocess.Popen([sys.executable, "-P", _HERE / "warm.py", address], **pipes)
    assert warm.stdout.readline(), warm.stderr.read()
    atexit.register(lambda: (warm.communicate(), folder.cleanup()))
    return [sys.executable, "-IS", _HERE / "warm_client.py", address]


def quick_command(variables=None):
    """The command as a fork of `warm.py`, unless the variables would change how Python starts.

    It doesn't suit a test of what the command imports, or one that signals it.
    """
    if (at_start := _read_at_start(variables or os.environ)) not in (_USUAL, _AT_MIDDAY):
        return COMMAND
    with _warming:
        return _warm_command(at_start)


def command(*words, code=0, program=None, **options):
    """Every command must end with its exit code and no traceback."""
    if not program:
        is_plain = options.keys() <= {"input", "stdin", "stdout", "cwd", "env", "encoding"}
        program = quick_command(options.get("env")) if is_plain else COMMAND
    options = PIPES | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
    done = subprocess.run([*program, *words], timeout=240, **options)
    assert done.returncode == code, done
    assert "Traceback" not in done.stderr, done.stderr
    return done


def parsed(text):
    return json.loads(text, parse_float=Decimal)


def data(*words, **options):
    return parsed(command(*words, "--output-format", "json", **options).stdout)


def command_with(**constants):
    """The command, with other values for constants of `orchestrator.cli.running`."""
    setting = f"from orchestrator.cli import running; vars(running).update({constants!r})"
    return [sys.executable, "-c", f"{setting}; import runpy; runpy.run_module('orchestrator', run_name='__main__')"]


@contextmanager
def started(*words, program=COMMAND, **options):
    with subprocess.Popen([*program, *words], **PIPES | {"stdin": subprocess.DEVNULL} | options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(stream.readline())
        assert lines[-1], f"{text!r} never came in {lines}"
    return lines


class Screen:
    """What a command has written to its terminal."""

    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._bytes = b""

    def until(self, text, times=1):
        while self._bytes.count(text.encode()) < times:
            self._bytes += (piece := os.read(self._descriptor, 65536))
            assert piece
        return self._bytes.decode(errors="replace")

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def all(self):
        with suppress(OSError):  # Linux ends a terminal with EIO.
            while piece := os.read(self._descriptor, 65536):
                self._bytes += piece
        return self._bytes.decode()


@contextmanager
def on_terminal(*words):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    try:
        with started(*words, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
            os.close(theirs)
            yield process, Screen(ours)
    finally:
        os.close(ours)
