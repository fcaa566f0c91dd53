import os
import threading

import pytest

from orchestrator.providers.routes import resolve_route
from orchestrator.testing.offline import sign_simulated_card
from tests.server.serving import MODEL


@pytest.fixture(autouse=True)
def within_one_period(midday):
    """Every caller has an allowance and a daily quota."""


@pytest.fixture
def gate():
    return threading.Event()


@pytest.fixture
def environment_for(tmp_path):
    """The variables that point a process at the provider, with a card signed for the model."""

    def environment(provider, model=MODEL):
        sign_simulated_card(tmp_path / "home", resolve_route(model, provider.base_url(model)), provider)
        return os.environ | provider.environment()

    return environment
