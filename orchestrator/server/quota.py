"""How much each caller has had stored today. A ceiling doesn't bound that: a session or a refused run costs nothing."""

from collections import Counter

from orchestrator.server.bodies import NewJob, NewRun
from orchestrator.server.refusals import Refusal

# About what the rows of a session, a run or an item take, beside its prompt.
ROW_BYTES = 1024
_DAY_SECONDS = 86_400


class Quota:
    """A daily limit on the bytes that each caller stores."""

    def __init__(self, daily_bytes: int) -> None:
        self._daily_bytes = daily_bytes
        self._day = 0
        self._used: Counter[str] = Counter()

    def charge(self, caller: str, size_bytes: int, now_ms: int) -> None:
        day, seconds = divmod(now_ms // 1000, _DAY_SECONDS)
        if day != self._day:
            self._day, self._used = day, Counter()
        used = self._used[caller] + size_bytes
        if used > self._daily_bytes:
            message = f"You may store {self._daily_bytes:,} bytes of sessions and prompts a day. Wait for 00:00 UTC."
            raise Refusal(429, "too_much_stored", message, {"Retry-After": str(_DAY_SECONDS - seconds)})
        self._used[caller] = used


def stored_bytes(body: object) -> int:
    if isinstance(body, NewRun):
        return ROW_BYTES + len((body.prompt or "").encode()) + body.file_characters()
    if not isinstance(body, NewJob):
        return ROW_BYTES
    texts = (prompt if isinstance(prompt, str) else prompt.text for prompt in body.prompts)
    return body.file_characters() + sum(ROW_BYTES + len(text.encode()) for text in texts)
