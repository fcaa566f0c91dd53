"""What a submission says of when its items run: its priority, its start time and its sample."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from actors.errors import UsageError
from orchestrator.agent import check_count
from orchestrator.jobs.start_time import StartTime, start_ms, starts_at
from orchestrator.record.jobs import rows, samples
from orchestrator.record.jobs.intake import Merged
from orchestrator.record.sql import Sql

MAX_PRIORITY = 1_000_000
MAX_SAMPLE = 10_000

_Part = Callable[[Sql, Merged], bool]


@dataclass(slots=True)
class Plan:
    """A job keeps its priority and start time if they are None, but not its sample. `remarks` are for the submitter."""

    sample: int | None
    priority: int | None
    not_before_ms: int | None
    now_ms: int
    remarks: list[str] = field(default_factory=list)

    def key_for(self, key: str | None) -> str | None:
        """The job's key. A sampled job with none gets one, since its rest is run by submitting it again under its
        key."""
        if key is None and self.sample is not None:
            key = f"sample-{secrets.token_hex(6)}"
            self.remarks.append(f"The job had no name, so it is called {key}.")
        return key

    def along_with(self, merge: _Part, job_id: str) -> _Part:
        """Wrap `merge` to save the plan first, in case the last part never comes, and to draw the sample with that
        part."""
        is_saved = False

        def part(sql: Sql, merged: Merged) -> bool:
            nonlocal is_saved
            if not is_saved:
                self._save(sql, job_id)
                is_saved = True
            if (is_last := merge(sql, merged)) and self.sample is not None:
                self._draw(sql, merged, job_id, self.sample)
            return is_last

        return part

    def _save(self, sql: Sql, job_id: str) -> None:
        job = rows.find(sql, job_id)
        priority = job.priority if self.priority is None else self.priority
        not_before_ms = job.not_before_ms if self.not_before_ms is None else self.not_before_ms
        if not_before_ms is not None and not_before_ms > self.now_ms:
            self.remarks.append(starts_at(not_before_ms))
        elif self.not_before_ms is not None:
            if self.not_before_ms < self.now_ms:
                self.remarks.append("The start time has passed, so the job can start now.")
            not_before_ms = None
        if (self.sample, priority, not_before_ms) != (job.sample, job.priority, job.not_before_ms):
            rows.set_plan(sql, job_id, self.sample, priority, not_before_ms)
        if self.sample is None and job.sample is not None:
            samples.forget(sql, job_id)
            self.remarks.append("The job had a sample. The rest now runs too.")

    def _draw(self, sql: Sql, merged: Merged, job_id: str, size: int) -> None:
        has_new_prompts = 2 * merged.counts["replaced"] > merged.counts.total()
        if (merged.settings_changed or has_new_prompts) and samples.forget_ended(sql, job_id):
            self.remarks.append("The earlier sample ran with other settings or prompts, so a new one is drawn.")
        had, added = samples.draw(sql, job_id, size)
        if "paused" not in rows.counts(sql, job_id, size):
            self.remarks.append("The sample takes in all that is left, so the job won't pause.")
        elif added:
            more = f"{added:,} more" if had else f"{added:,}"
            self.remarks.append(f"A sample of {more}, spread over the items, will run. The job then pauses.")
        else:
            self.remarks.append(f"The job has a sample of {had:,} already. For more, give a larger one.")


def make_plan(sample: int | None, priority: int | None, not_before: StartTime | None, now_ms: int) -> Plan:
    check_sample("sample", sample)
    check_priority("priority", priority)
    return Plan(sample, priority, None if not_before is None else start_ms(not_before, now_ms, "not_before"), now_ms)


def check_sample(name: str, sample: int | None) -> None:
    check_count(name, sample)
    if sample and sample > MAX_SAMPLE:
        raise UsageError(f"{name} can be at most {MAX_SAMPLE:,}. Give a lower number, or leave it out to run all.")


def check_priority(name: str, priority: int | None) -> None:
    if priority is not None and (type(priority) is not int or abs(priority) > MAX_PRIORITY):
        raise UsageError(
            f"{name} must be a whole number from {-MAX_PRIORITY:,} to {MAX_PRIORITY:,}. Higher runs first."
        )
