"""A session with a key is made only once, even if its account has gone from the ledger."""

import pytest

from orchestrator import Agent, UnverifiedRecord
from orchestrator.testing import offline

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")


async def test_a_key_whose_ledger_was_deleted_gets_no_new_ceiling(record, tmp_path):
    async with offline("Done.", record=record.location, home=tmp_path) as orch:
        await orch.start(AGENT, key="k", max_usd=1)
    record.sql("DELETE FROM ledger")
    record.sql("DELETE FROM checkpoints")
    async with offline("Done.", record=record.location, home=tmp_path) as orch:
        with pytest.raises(UnverifiedRecord, match="missing from the ledger"):
            await orch.start(AGENT, key="k", max_usd=1)
