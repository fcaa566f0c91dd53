import pwd

import pytest

from orchestrator import Orchestrator, UsageError


@pytest.mark.anyio
async def test_a_user_with_no_home_gets_no_folder_named_tilde(monkeypatch, tmp_path):
    monkeypatch.delenv("ORCHESTRATOR_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # As for a container's arbitrary user id.
    monkeypatch.chdir(tmp_path)

    with pytest.raises(UsageError, match="Set ORCHESTRATOR_HOME"):
        async with Orchestrator():
            pass
    assert list(tmp_path.iterdir()) == []
