import pytest

from tests.cli.simulated import simulate_fixture  # noqa: F401


@pytest.fixture(autouse=True)
def long_rests(monkeypatch):
    """A worker in this process gives a job that it can't run one try, however long the test takes."""
    monkeypatch.setattr("orchestrator.jobs.runner.FIRST_REST_SECONDS", 3_600)
