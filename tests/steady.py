"""Fixtures that keep other programs' ports, and the turn of a day or a month, out of a test."""

import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

_DAY_NS = 86_400 * 10**9
MIDDAY = str(Path(__file__).parent / "midday")


@pytest.fixture
def reserved_port():
    """Nothing listens on it, and the system gives it to no one else. A server that sets SO_REUSEADDR can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def midday(monkeypatch):
    """The product's clock starts at the next noon in UTC, in child processes too, so no allowance renews."""
    ahead_ns = (_DAY_NS // 2 - time.time_ns()) % _DAY_NS
    monkeypatch.setattr("orchestrator.clock.time", SimpleNamespace(time_ns=lambda: time.time_ns() + ahead_ns))
    monkeypatch.setenv("CLOCK_AHEAD_NS", str(ahead_ns))
    monkeypatch.setenv("PYTHONPATH", MIDDAY)
