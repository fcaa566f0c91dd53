"""How a run ended, as a chat's page is told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import orjson

from orchestrator.record.run_rows import RunRow
from orchestrator.server import copies
from orchestrator.server.advice import RUN_AGAIN, start_anew
from orchestrator.server.chat.conversation import Step
from orchestrator.server.chat.parts import Json

# The SDK's reason for each outcome that is no error.
_FINISH_REASONS = {
    "completed": "stop",
    "awaiting_approval": "tool-calls",
    "suspended": "other",
    "cancelled": "interrupted",
}
_PAUSES = {
    "awaiting_approval": "{} needs approval.",
    "suspended": "{} is waiting for a result. The answer can go on once that has come.",
    "cancelled": "The answer was stopped.",
}


@dataclass(frozen=True, slots=True)
class Ending:
    """A run's outcome, which is `aborted` if it has no result, and None while it runs. It has no dollars.

    One that `is_only_text` has completed with some `text`, which cites nothing.
    """

    run: RunRow
    outcome: str | None = None
    reason: str | None = None
    message: str | None = None
    text: str = ""
    is_only_text: bool = False

    @classmethod
    def of(cls, run: RunRow) -> Self:
        if (stored := copies.with_ending(run).ending) is None:
            return cls(run)
        ending = orjson.loads(stored)
        if error := ending.get("error"):
            return cls(run, "aborted", error["code"], _for_a_chat(error["message"], run))
        outcome, reason, message, text = (ending["result"][name] for name in ("outcome", "reason", "message", "text"))
        message = _PAUSES[outcome].format(reason) if outcome in _PAUSES else message and _for_a_chat(message, run)
        is_only_text = outcome == "completed" and bool(text) and not ending["result"].get("citations")
        return cls(run, outcome, reason, message, text, is_only_text)

    @property
    def finish_reason(self) -> str | None:
        """The finish reason to send, or None if the page is to show an error."""
        return _FINISH_REASONS.get(self.outcome or "")

    def metadata(self) -> Json:
        said = {"outcome": self.outcome, "reason": self.reason, "message": self.message}
        return {"session_id": self.run.session_id, "run_id": self.run.id, **said}

    def applied_to(self, steps: Sequence[Step]) -> Sequence[Step]:
        """The steps with the result's text, which wins: it keeps a cut reply's text, and hooks may have changed it."""
        if steps and not steps[-1].calls:
            return [*steps[:-1], replace(steps[-1], text=self.text)] if self.text or self.reason == "vetoed" else steps
        if steps and (self.text == steps[-1].text or not all(progress.result for _, progress in steps[-1].calls)):
            return steps
        return [*steps, Step(self.text)] if self.text else steps


def _for_a_chat(message: str, run: RunRow) -> str:
    """The service's words, with a next step that someone in front of a chat can take."""
    message = message.replace(RUN_AGAIN, "To go on, try again.")
    return message.replace(start_anew(run.session_id), "To go on, start a new chat.")
