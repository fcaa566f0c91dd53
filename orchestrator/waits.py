"""Tool calls that wait: for a person's decision, for a time, or for a delivery."""

from dataclasses import dataclass
from datetime import datetime
from shlex import quote
from typing import Literal

from actors.errors import UsageError
from orchestrator.approvals import Approval
from orchestrator.ids import allowance_key, check_key, new_id

MAX_WAIT_SECONDS = 3_650 * 86_400

WaitKind = Literal["approval", "suspension"]
WaitState = Literal["waiting", "approved", "denied", "delivered", "expired", "withdrawn"]
DeliveryStatus = Literal["delivered", "kept", "late", "duplicate"]


class Suspend(BaseException):
    """The signal that a tool raises to wait for the delivery of `key`, for `seconds`, or for whichever comes first.

    The tool is not run again: the delivery's text is the call's result. With no seconds left, it doesn't wait.
    Like a cancellation, it is no `Exception`, so that a handler of errors lets it pass.
    """

    def __init__(self, *, key: str | None = None, seconds: float | None = None) -> None:
        if key is None and seconds is None:
            raise UsageError("Suspend needs a key to wait for, a number of seconds, or both.")
        if key is not None:
            check_key(key)
        if seconds is not None:
            check_seconds("seconds", seconds, above=-float("inf"))
        super().__init__("Only a tool can wait, by raising Suspend while a run calls it.")
        self.key = key
        self.seconds = seconds


def check_seconds(name: str, seconds: object, above: float = 0) -> None:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and above < seconds <= MAX_WAIT_SECONDS):
        least = " above zero" if above == 0 else ""
        raise UsageError(f"{name} must be a number of seconds{least}, up to ten years. Got {seconds!r:.80}.")


@dataclass(frozen=True, slots=True)
class Wait:
    """A tool call that was put off, for an approval or because its tool raised `Suspend`.

    It waits for a decision or for the delivery of `key`, and no longer than `until`. In any other `state` than
    "waiting" it is due: the job `job_id` goes on by itself, or else the session `resume_id` needs a run with no prompt.
    That is the call's own session, or the one that delegated to it.
    """

    id: str
    kind: WaitKind
    state: WaitState
    session_id: str
    tool: str
    arguments: str
    key: str | None
    allowance_id: str | None
    since: datetime
    until: datetime | None
    resume_id: str
    job_id: str | None = None


@dataclass(frozen=True, slots=True)
class Delivery:
    """What became of a delivery. `message` says it for people.

    It was `delivered` to the calls in `waits`. One that is `kept` found no call waiting, and goes to the next that
    does. So does one that is `late`, for the calls in `waits`, whose time had run out. A `duplicate` changed nothing.
    """

    key: str
    status: DeliveryStatus
    message: str
    waits: tuple[Wait, ...] = ()


def new_wait_id(kind: WaitKind) -> str:
    return new_id("a_" if kind == "approval" else "w_", None, None)


def kind_of(wait_id: str) -> WaitKind:
    return "approval" if wait_id.startswith("a_") else "suspension"


def as_approval(wait: Wait) -> Approval:
    return Approval(wait.id, wait.session_id, wait.tool, wait.arguments, wait.since, wait.until)


def time_of(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def what_it_awaits(wait: Wait) -> str:
    """Describe a wait, as in: pay waits for the delivery of 'paid-7' until 2027-01-03 09:00:00 UTC"""
    what = "needs approval" if wait.kind == "approval" else "waits"
    key = "" if wait.key is None else f" for the delivery of {wait.key!r}"
    until = f" {'by' if wait.kind == 'approval' else 'until'} {time_of(wait.until)}" if wait.until else ""
    return f"{wait.tool} {what}{key}{until}"


def next_step(waits: tuple[Wait, ...], session_id: str | None) -> str:
    """What the first waits for, and what the operator does about it. A job's item has no `session_id` to resume."""
    wait, resume = waits[0], f"orchestrator resume {session_id}"
    if wait.kind == "approval":
        command = f"orchestrator approvals approve {wait.id}"
    elif wait.key is not None:
        scope = f"--allowance={quote(allowance_key(wait.allowance_id))} " if wait.allowance_id else ""
        command = f"orchestrator deliver {scope}{'-- ' * wait.key.startswith('-')}{quote(wait.key)} TEXT"
    else:
        return f"{what_it_awaits(wait)}." + (f" After that, run: {resume}" if session_id else "")
    return f"{what_it_awaits(wait)}. Run: {command}" + (f", then: {resume}" if session_id else "")
