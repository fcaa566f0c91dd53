import gc
import os
import signal

import pytest

from tests.record.records import cluster, postgres, record, shared_database  # noqa: F401
from tests.steady import midday, reserved_port  # noqa: F401

_SETTINGS = ("ORCHESTRATOR_", "OTEL_", "AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "CLOUD_ML_")
# With no credentials, each cloud's library would ask the machine's metadata server. Google's reads this on import.
_NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "NO_GCE_CHECK": "true",
}
os.environ.update(_NO_METADATA)
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers():
    """More than there are cores, since a test spends about a third of its time waiting."""
    return (os.cpu_count() or 1) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting leaves, the tests and the libraries that they import, is too much to walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(50_000)  # As the command does.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow what starts a browser, and the runs on PostgreSQL under trio.

    A record is used from threads of its own, so that pair seldom differs from the other three.
    """
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_fourth_pair = (given.get("record"), given.get("anyio_backend")) == ("postgres", "trio")
        if is_fourth_pair or "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """No test sees the developer's home folder, keys, endpoints, proxies or cloud accounts."""
    for name in list(os.environ):
        if name in _NO_METADATA:
            continue
        if name.startswith(_SETTINGS) or name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "home"))
    # No test needs a public authority, and each new HTTP client would take 30 ms to load them all.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG", "SSL_CERT_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
