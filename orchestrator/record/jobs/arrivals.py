"""The mark on a job whose items are going in by parts. Until the last part is in, none of its items starts.

A mark is a row of `job_waits` at a position that no item has. In place of an approval it names the submitter's lock on
the record, so a submitter that is killed is seen to be gone.
"""

import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from orchestrator.record import processes
from orchestrator.record.sql import Sql

IS_MARK = "position <= 0"
# A submission that is repeated finds its new settings already saved, so its mark says that they were new.
_SAME_SETTINGS, _NEW_SETTINGS = 0, -1

State = Literal["under_way", "cut_short"]


def state(sql: Sql, job_id: str) -> State | None:
    """None for a job that is whole."""
    if not (marks := _marks(sql, job_id)):
        return None
    return "under_way" if any(processes.is_live(sql, owner) for owner, _ in marks) else "cut_short"


def had_new_settings(sql: Sql, job_id: str) -> bool:
    return bool(sql.query("SELECT 1 FROM job_waits WHERE job = ? AND position = ?", (job_id, _NEW_SETTINGS)))


@dataclass(slots=True)
class Arrival:
    """One submission to a job. `token` tells it from others of the same process."""

    job_id: str
    token: str = field(default_factory=partial(secrets.token_hex, 4))
    has_marked: bool = False

    def mark(self, sql: Sql, *, new_settings: bool) -> None:
        self.has_marked = True
        row = (self.job_id, _NEW_SETTINGS if new_settings else _SAME_SETTINGS, f"{sql.process} {self.token}")
        sql.execute("INSERT INTO job_waits VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)

    def give_up(self, sql: Sql) -> None:
        """For a submission that ends early in a process that lives on."""
        statement = f"UPDATE job_waits SET approval = ? WHERE job = ? AND {IS_MARK} AND approval = ?"
        sql.execute(statement, (f" {self.token}", self.job_id, f"{sql.process} {self.token}"))

    def finish(self, sql: Sql, *, is_repeat: bool) -> None:
        """Only a repeat makes up for a submission that was cut short. Other items under the same name don't."""
        for owner, token in _marks(sql, self.job_id):
            # One of this process may have been unable to give up. If it is still at work, it marks the job again.
            if token == self.token or (is_repeat and (owner == sql.process or not processes.is_live(sql, owner))):
                statement = f"DELETE FROM job_waits WHERE job = ? AND {IS_MARK} AND approval = ?"
                sql.execute(statement, (self.job_id, f"{owner} {token}"))


def _marks(sql: Sql, job_id: str) -> list[tuple[str, str]]:
    found = sql.query(f"SELECT approval FROM job_waits WHERE job = ? AND {IS_MARK}", (job_id,))
    return [str(each).partition(" ")[::2] for (each,) in found]
