"""A job's sample: the items that may run while the rest stay in the queue.

A job with a `sample` starts only its items that are marked `is_sampled`. So the rest never have to be rewritten.
"""

from collections.abc import Iterator
from itertools import islice
from random import Random

from orchestrator.record.jobs import rows
from orchestrator.record.sql import Row, Sql

_IN_SAMPLE = "FROM job_items WHERE job = ? AND is_sampled = 1"
_GOLDEN_STEP = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.


def spread(total: int) -> Iterator[int]:
    """Every number below `total` once, in an order whose every beginning is spread evenly over them.

    Each step of the golden ratio lands in one of the widest gaps. A small shift keeps the steps from falling in time
    with a pattern in the rows, such as every other one.
    """
    seen: set[int] = set()
    chance, step = Random(0), 0
    while len(seen) < total:
        point = (2**63 + step * _GOLDEN_STEP + chance.getrandbits(64) // (8 * step + 32)) % 2**64
        step += 1
        if (index := point * total >> 64) not in seen:
            seen.add(index)
            yield index


def draw(sql: Sql, job_id: str, size: int) -> tuple[int, int]:
    """Add queued items to the sample until it has `size`. Gives how many it had, and how many were added."""
    had = {position for (position,) in sql.query(f"SELECT position {_IN_SAMPLE}", (job_id,))}
    if len(had) >= size:
        return len(had), 0
    queued = sql.query("SELECT position FROM job_items WHERE state = 'queued' AND job = ?", (job_id,))
    positions = sorted(had.union(position for (position,) in queued))
    in_turn = (positions[index] for index in spread(len(positions)))
    added = list(islice((position for position in in_turn if position not in had), size - len(had)))
    for position in added:
        sql.defer("UPDATE job_items SET is_sampled = 1 WHERE job = ? AND position = ?", (job_id, position))
    return len(had), len(added)


def forget(sql: Sql, job_id: str) -> None:
    sql.execute("UPDATE job_items SET is_sampled = 0 WHERE job = ? AND is_sampled = 1", (job_id,))


def forget_ended(sql: Sql, job_id: str) -> int:
    """Take the items that have ended out of the sample, and return their number."""
    statement = f"UPDATE job_items SET is_sampled = 0 WHERE job = ? AND is_sampled = 1 AND NOT {rows.IS_UNFINISHED}"
    return sql.execute(statement, (job_id,))


def members(sql: Sql, job_id: str) -> list[Row]:
    """The state and session of each."""
    return list(sql.query(f"SELECT state, session {_IN_SAMPLE}", (job_id,)))


def only_sampled(sample: int | None) -> str:
    """What a query for the items that may start adds to its conditions."""
    return "" if sample is None else "AND is_sampled = 1"


def has_queued(sql: Sql, job_id: str) -> bool:
    return bool(sql.query(f"SELECT 1 {_IN_SAMPLE} AND state = 'queued' LIMIT 1", (job_id,)))
