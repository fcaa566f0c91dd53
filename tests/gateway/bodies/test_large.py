"""Bodies that are too large for orjson."""

import subprocess
import sys

import pytest

from orchestrator.gateway.bodies import parsing
from orchestrator.gateway.refusal import Refusal

UNDER_A_CAP = """
import resource
from pathlib import Path

from tests.gateway.bodies.asking import CHAT, Asked

data = b'{"model":"m","prediction":{"content":"%b"}}' % (b"a" * 24 * 2**20)
cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 8 * len(data)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
Asked(CHAT, data)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_large_body_is_read_under_a_limit_on_address_space(pytestconfig):
    subprocess.run([sys.executable, "-c", UNDER_A_CAP], cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize(
    "value",
    [
        b'"\\u00e9\\ud83d\\ude00\\/\\n"',
        b'"\\ud800"',
        b"[1e999, 1.50, 100000000000000000000]",
        b'{"c":1,"c":2}',
        b"NaN",
        b'"\xff"',
        pytest.param(b"[" * 253 + b"1" + b"]" * 253, id="deepest"),
        pytest.param(b"[" * 254 + b"1" + b"]" * 254, id="too deep"),
    ],
)
def test_a_large_body_is_read_as_a_small_one_is(value, monkeypatch):
    def outcome():
        try:
            return parsing.parse(b'{"a": %b}' % value)
        except Refusal as refusal:
            return refusal.message

    small = outcome()
    monkeypatch.setattr(parsing, "_LARGE_BYTES", 0)
    assert outcome() == small
