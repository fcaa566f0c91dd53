import pytest

from tests.gateway.calling import in_front_of
from tests.providers.conftest import proxy, server, url  # noqa: F401


@pytest.fixture
async def gateway(server, tmp_path, monkeypatch):  # noqa: F811
    """In front of the scripted `server`."""
    async with in_front_of(server.url, tmp_path / "home", monkeypatch) as gateway:
        yield gateway
