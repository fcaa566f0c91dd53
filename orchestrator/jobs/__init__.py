"""Jobs: prompts that wait in the record until a worker runs them, under one ceiling."""

from orchestrator.jobs.job import Item, ItemState, Job, JobState, Submission

__all__ = ["Item", "ItemState", "Job", "JobState", "Submission"]
