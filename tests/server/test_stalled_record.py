"""A request for a run doesn't outwait its agent's time for a record that is locked, and leaves no run behind."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from tests.server.serving import AGENT, workers


@pytest.mark.anyio
async def test_a_run_that_gave_up_on_a_locked_record_is_not_listed(tmp_path, monkeypatch):
    async with workers(tmp_path, "Hi.", run_jobs=False) as (provider, client):
        runs, policy = f"{await client.session()}/runs", client.service.policy
        hurried = replace(policy.offers["chat"], agent=replace(AGENT, max_seconds=0.01))
        client.service.policy = replace(policy, offers={"chat": hurried})
        with closing(sqlite3.connect(tmp_path / "record.db", timeout=60)) as other, monkeypatch.context() as patch:
            other.execute("BEGIN IMMEDIATE")
            patch.setattr("orchestrator.record.threads.STALL_SECONDS", 0.1)
            assert await client.refusal("POST", runs, {"prompt": "Hello.", "key": "k"}) == (503, "record_unavailable")
        client.service.policy = policy
        await client.get("/cost")  # Its commits come after those that waited.
        assert await client.get(runs) == {"runs": []}
        assert (await client.post(runs, prompt="Hello.", key="k"))["result"]["text"] == "Hi."
        assert len(provider.requests) == 1
