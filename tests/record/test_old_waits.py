"""Approvals that format 1 stored are listed as the waits that they are."""

import pytest

from orchestrator.testing import offline
from tests.stored.restoring import restore


@pytest.mark.anyio
@pytest.mark.parametrize("decision", [None, "approved"])
async def test_an_approval_is_listed_until_its_session_has_gone_on(record, tmp_path, decision):
    home = restore(tmp_path / "home", record)
    went_on, waiting = (
        record.sql("SELECT id FROM sessions WHERE key = ?", key)[0][0] for key in ("refunded", "waiting")
    )
    [(approval,)] = record.sql("SELECT id FROM approvals WHERE session = ?", waiting)
    record.sql("UPDATE approvals SET decision = ? WHERE id = ?", decision, approval)
    async with offline([], home=home, record=record.location) as orch:
        listed = [(wait.id, wait.state, wait.resume_id) for wait in await orch.waits(waiting)]
        assert (listed, await orch.waits(went_on)) == ([(approval, decision or "waiting", waiting)], [])
