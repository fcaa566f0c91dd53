import pytest

from orchestrator.pricing import files


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def pass_a_second(monkeypatch):
    """Moves on the clock by which cached files are checked again."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def __call__(self):
            self.now += 1

    monkeypatch.setattr(files, "time", clock := Clock())
    return clock
