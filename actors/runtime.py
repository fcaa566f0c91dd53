"""Mailboxes, one-slot replies, and the loop that keeps an actor alive."""

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from actors.errors import CallerFault, OrchestratorError, ShuttingDown

M = TypeVar("M")
T = TypeVar("T")


def shutting_down() -> ShuttingDown:
    return ShuttingDown("The orchestrator is closed. Use its sessions inside its `async with` block.")


class Answer(Generic[T]):
    """A one-slot channel. Sending never blocks, and only the first value or error counts.

    Notices may come before the value. `on_notice` gets each of them on the receiver's task, never on the sender's.
    """

    __slots__ = ("__weakref__", "_changed", "_error", "_is_sent", "_notices", "_on_notice", "_value", "abandoned")
    _value: T

    def __init__(self, on_notice: Callable[[Any], object] | None = None) -> None:
        self._changed: anyio.Event | None = None  # Only while the receiver waits.
        self._is_sent = False
        self._error: Exception | None = None
        self._on_notice = on_notice
        self._notices: list[object] | None = None
        self.abandoned = False

    def send(self, value: T) -> None:
        if not self._is_sent:
            self._value, self._is_sent = value, True
            self._wake()

    def fail(self, error: Exception) -> None:
        if not self._is_sent:
            self._error, self._is_sent = error, True
            self._wake()

    def notify(self, notice: object) -> None:
        if self._on_notice and not self._is_sent:
            self._notices = self._notices or []
            self._notices.append(notice)
            self._wake()

    async def receive(self) -> T:
        try:
            if self._is_sent:
                await checkpoint()
            while not self._is_sent:
                if self._notices:
                    self._deliver_notices()
                else:
                    self._changed = self._changed or anyio.Event()
                    await self._changed.wait()
        except BaseException:
            self.abandoned = True
            raise
        finally:
            self._deliver_notices()
            self._on_notice = None  # It may refer back to this, and only the collector would then free them.
        if self._error is not None:
            raise self._error
        return self._value

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def _deliver_notices(self) -> None:
        if self._notices and self._on_notice:
            notices, self._notices = self._notices, None
            for notice in notices:
                self._on_notice(notice)


class Doorbell:
    """A signal that lets one task wait for several things."""

    __slots__ = ("_is_rung", "_rung")

    def __init__(self) -> None:
        self._is_rung = False
        self._rung: anyio.Event | None = None  # Only while a task waits.

    def ring(self) -> None:
        self._is_rung = True
        if self._rung:
            self._rung.set()
            self._rung = None

    async def wait(self, seconds: float = math.inf) -> None:
        if self._is_rung or seconds <= 0:
            await checkpoint()
        else:
            self._rung = self._rung or anyio.Event()
            with anyio.move_on_after(seconds) if seconds < math.inf else nullcontext():
                await self._rung.wait()
        self._is_rung = False


class Mailbox(Generic[M]):
    """A channel on which sending never blocks, so no two actors can wait on each other.

    Its length is bounded by its senders: runs are limited in number, and each waits for its answers.
    """

    def __init__(self, doorbell: Doorbell | None = None) -> None:
        self._unread: list[M] = []
        self.doorbell = doorbell or Doorbell()
        self.is_open = True

    def post(self, message: M) -> None:
        if not self.is_open:
            raise shutting_down()
        self._unread.append(message)
        self.doorbell.ring()

    def take_all(self) -> list[M]:
        taken, self._unread = self._unread, []
        return taken

    def close(self) -> list[M]:
        """Refuse further messages, and give those that were never taken."""
        self.is_open = False
        self.doorbell.ring()
        return self.take_all()


class Responder(Generic[M, T]):
    """An actor that answers each question with `respond`. A fault fails that question alone, and names `what`."""

    def __init__(self, what: str, respond: Callable[[M], T]) -> None:
        self._what = what
        self._respond = respond
        self._mailbox: Mailbox[tuple[M, Answer[T]]] = Mailbox()

    def ask(self, question: M) -> Awaitable[T]:
        answer: Answer[T] = Answer()
        self._mailbox.post((question, answer))
        return answer.receive()

    async def run(self) -> None:
        try:
            while self._mailbox.is_open:
                self._answer_all()
                await self._mailbox.doorbell.wait()
        finally:
            self.close()

    def close(self) -> None:
        for _, answer in self._mailbox.close():
            answer.fail(shutting_down())

    def _answer_all(self) -> None:
        questions = self._mailbox.take_all()
        for question, answer in questions:
            try:
                answer.send(self._respond(question))
            except OrchestratorError as error:
                answer.fail(error)
            except KeyboardInterrupt:
                for _, unanswered in questions:
                    unanswered.fail(shutting_down())
                raise
            except BaseException as error:
                answer.fail(CallerFault.of(self._what, error))
