"""A job on Temporal is a set of lanes: workflows that each run its items one after another.

Lanes don't wait for one another, so each can start a fresh history at any time. Only ids enter it.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import is_cancelled_exception

# A new behaviour takes a new name, since a running workflow must replay as it was recorded.
LANE = "orchestrator-lane-v1"
RUN_ITEM = "orchestrator-run-item"
CANCEL_JOB = "orchestrator-cancel-job"

ITEMS_IN_ONE_HISTORY = 50
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=30))


@workflow.defn(name=LANE, sandboxed=False)
class Lane:
    """A workflow that runs one job's items, one after another."""

    @workflow.run
    async def run(self, job_id: str) -> None:
        try:
            for _ in range(ITEMS_IN_ONE_HISTORY):
                session_id = await workflow.execute_activity(
                    RUN_ITEM,
                    job_id,
                    start_to_close_timeout=timedelta(days=365),
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                    retry_policy=_RETRY,
                )
                if session_id is None:
                    return
        except BaseException as error:
            if is_cancelled_exception(error):
                await workflow.execute_activity(
                    CANCEL_JOB, job_id, start_to_close_timeout=timedelta(minutes=2), retry_policy=_RETRY
                )
            raise
        workflow.continue_as_new(job_id)
