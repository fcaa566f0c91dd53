"""The mark on a job whose items are going in by parts. Until the last part is in, none of its items starts.

A mark is claimed by the submitting process, so a submitter that is killed is seen to be gone.
"""

import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from orchestrator.record import processes
from orchestrator.record.sql import Row, Sql

State = Literal["under_way", "cut_short"]


def state(sql: Sql, job_id: str) -> State | None:
    """Whether a job's submission is under way or was cut short. None if the job is fully submitted."""
    if not (marks := _marks(sql, job_id)):
        return None
    return "under_way" if any(processes.is_live(sql, process) for _, process in marks) else "cut_short"


def had_new_settings(sql: Sql, job_id: str) -> bool:
    """Whether the submission changed the job's settings. A repeat finds them saved, and can only tell from this."""
    return bool(sql.query("SELECT 1 FROM job_arrivals WHERE job = ? AND has_new_settings = 1", (job_id,)))


def forget(sql: Sql, job_id: str) -> None:
    sql.execute("DELETE FROM job_arrivals WHERE job = ?", (job_id,))


@dataclass(slots=True)
class Arrival:
    """One submission to a job. `token` tells it from the others."""

    job_id: str
    token: str = field(default_factory=partial(secrets.token_hex, 8))
    has_marked: bool = False

    def mark(self, sql: Sql, *, new_settings: bool) -> None:
        self.has_marked = True
        sql.execute(
            "INSERT INTO job_arrivals VALUES (?, ?, ?, ?) "
            "ON CONFLICT (job, token) DO UPDATE SET process = excluded.process",
            (self.job_id, self.token, sql.process, int(new_settings)),
        )

    def give_up(self, sql: Sql) -> None:
        """Mark the submission as cut short, when it ends early in a process that lives on."""
        sql.execute("UPDATE job_arrivals SET process = NULL WHERE job = ? AND token = ?", (self.job_id, self.token))

    def finish(self, sql: Sql, *, is_repeat: bool) -> None:
        """Clear this submission's mark. A repeat also clears those of submissions that were cut short; other items
        under the same name don't."""
        for token, process in _marks(sql, self.job_id):
            # One of this process may have been unable to give up. If it is still at work, it marks the job again.
            if token == self.token or (is_repeat and processes.claim_of(sql, process) != "held"):
                sql.execute("DELETE FROM job_arrivals WHERE job = ? AND token = ?", (self.job_id, token))


def _marks(sql: Sql, job_id: str) -> list[Row]:
    return list(sql.query("SELECT token, process FROM job_arrivals WHERE job = ?", (job_id,)))
