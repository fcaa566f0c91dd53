"""Claims on rows. A session, a job's item, a submission or an HTTP run is claimed by naming a process in its row.

A process's name is that of its lock on the record, so a claim lasts exactly as long as the lock does. There is no timer
and no heartbeat, and no one has to clear up after a process that was killed.
"""

from collections.abc import Iterable
from typing import Literal

from orchestrator.record.sql import Row, Sql

ClaimState = Literal["free", "ours", "held", "dead"]


def claim_of(sql: Sql, process: str | None) -> ClaimState:
    """The state of the claim on a row that names this process. `held` means that another live process has it."""
    if not process:
        return "free"
    if process == sql.process:
        return "ours"
    return "held" if sql.is_alive(process) else "dead"


def is_live(sql: Sql, process: str | None) -> bool:
    return claim_of(sql, process) in ("ours", "held")


def count_claims(sql: Sql, counts: Iterable[Row]) -> tuple[int, dict[str, int]]:
    """Count the live claims, and each dead process's claims, from rows of (process, count)."""
    by_process = {row[0]: row[1] for row in counts}
    dead = {process: count for process, count in by_process.items() if not is_live(sql, process)}
    return sum(by_process.values()) - sum(dead.values()), dead
