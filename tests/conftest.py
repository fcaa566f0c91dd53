import os

import pytest

from tests.record.records import cluster, postgres, record  # noqa: F401
from tests.steady import midday, reserved_port  # noqa: F401


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """No test sees the developer's home folder, keys, endpoints or proxies."""
    for name in list(os.environ):
        if name.startswith(("ORCHESTRATOR_", "OTEL_")) or name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "home"))
