"""A worker's one write on a job: it ends the items that it has run, and claims others."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orchestrator.record.jobs import claims, rows
from orchestrator.record.jobs.claims import Claim, ItemEnding
from orchestrator.record.jobs.rows import JobRow
from orchestrator.record.sql import Sql


@dataclass(slots=True)
class Exchange:
    """Some `endings`, for up to `most` other items, which are then `taken`.

    Both methods are safe to repeat, for a commit whose outcome is unknown.
    """

    job: JobRow
    endings: Sequence[tuple[Claim, ItemEnding]]
    most: int = 0
    may_take_suspect: bool = False
    fitting: Callable[[list[int]], int] = len
    taken: list[Claim] = field(default_factory=list)
    _token: str = ""

    def make(self, sql: Sql, now_ms: int) -> None:
        self._end(sql)
        if self.most:
            self._token = self._token or secrets.token_hex(8)
            self.taken = claims.claim(
                sql, self.job, self._token, self.most, now_ms, self.fitting, may_take_suspect=self.may_take_suspect
            )
        if self.endings and not self.taken:
            rows.update_openness(sql, self.job.id)

    def take_none(self, sql: Sql) -> None:
        """Only end the items. What was taken before is given back."""
        self._end(sql)
        if self.endings:
            rows.update_openness(sql, self.job.id)

    def _end(self, sql: Sql) -> None:
        if self._token:
            claims.withdraw(sql, self.job.id, self._token)
        claims.end(sql, self.job.id, self.endings)
