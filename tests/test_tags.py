"""Which tags a session's and a job's requests are recorded with."""

import pytest

from orchestrator import Agent, UsageError
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import offline

pytestmark = pytest.mark.anyio

AGENT = Agent(EXAMPLE)


async def requests_by_feature(orch):
    return {row.tags["feature"]: row.requests for row in await orch.spend(by=["tag:feature"])}


async def test_tags_cover_descendants_and_a_key_keeps_the_first_ones():
    async with offline("Hi.") as orch:
        session = await orch.start(AGENT, key="k", tags={"feature": "search"})
        await session.fan_out(["a", "b"])
        await (await orch.start(AGENT, key="k", tags={"feature": "other"})).run("Hi.")
        assert await requests_by_feature(orch) == {"search": 3}


async def test_going_on_keeps_the_tags_unless_others_are_given_even_after_a_restart_and_an_erasure(tmp_path):
    async with offline("Hi.", home=tmp_path) as orch:
        session = await orch.start(AGENT, tags={"feature": "search"})
        forks = await session.fan_out(["Hi."] * 30)  # Enough for a checkpoint.
    async with offline("Hi.", home=tmp_path) as orch:
        for tags in (None, {"feature": "other"}, {}):
            await (await orch.start(AGENT, history=forks[0].session_id, tags=tags)).run("More.")
        await orch.erase(session.id)
        assert await requests_by_feature(orch) == {"search": 31, "other": 1, None: 1}


async def test_a_job_keeps_its_tags_when_it_is_submitted_again_or_carried_on():
    async with offline("Hi.") as orch:
        first = await orch.jobs.submit(AGENT, items=["a"], key="k", max_usd=0, tags={"feature": "batch"})
        for tags, notices in ((None, 0), ({"feature": "batch"}, 0), ({"feature": "other"}, 1)):
            again = await orch.jobs.submit(AGENT, items=["a", "b"], key="k", max_usd=0, tags=tags)
            assert sum("keeps the tags" in each for each in again.notices) == notices
        await orch.jobs.carry_on(first.job_id, max_usd=1)
        await orch.jobs.work(until_idle=True)
        assert await requests_by_feature(orch) == {"batch": 2}


@pytest.mark.parametrize("tags", ["a=b", {"a": 1}, {"a b": "c"}, {"a": "\ud800"}, {f"n{n}": "x" for n in range(17)}])
async def test_wrong_tags_make_nothing(tags):
    async with offline([]) as orch:
        with pytest.raises(UsageError, match="tag"):
            await orch.start(AGENT, tags=tags)
        with pytest.raises(UsageError, match="tag"):
            await orch.jobs.submit(AGENT, "Hi.", tags=tags)
        assert await orch.sessions() == []
