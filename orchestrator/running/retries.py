"""Decides when a failed request is tried again, and when to give up on its model."""

import random

import anyio

from actors.backoff import backoff
from actors.dispatch.endings import Failure
from orchestrator.agent import Retry

MAX_LOSSES_FOR_ONE_REPLY = 4


class Retries:
    """One model's failed attempts at one reply, from the first of them."""

    def __init__(self, retry: Retry) -> None:
        self.attempts = 0
        self._retry = retry
        self._losses = 0
        self._give_up_at = anyio.current_time() + retry.max_seconds

    @property
    def seconds_left(self) -> float:
        return self._give_up_at - anyio.current_time()

    def delay_after(self, failure: Failure, *, was_lost: bool) -> float | None:
        """Counts the attempt, and gives the seconds until the next. None if there is to be none."""
        retry = self._retry
        self.attempts += 1
        self._losses += was_lost
        pause = backoff(retry.first_delay_seconds, retry.max_delay_seconds, self.attempts)
        delay = max(failure.retry_after_seconds or 0, pause * random.uniform(0.75, 1))
        is_spent = self.attempts == retry.attempts or delay > self.seconds_left
        return None if not failure.transient or is_spent or self._losses >= MAX_LOSSES_FOR_ONE_REPLY else delay
