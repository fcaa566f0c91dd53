"""A chat's turns: running one, cancelling it, asking for its approvals, and warning as a ceiling nears."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import anyio

from actors.errors import OrchestratorError
from orchestrator.admin.deciding import TooLate
from orchestrator.approvals import Approval
from orchestrator.cli.approvals import describe_call
from orchestrator.cli.chat_input import Lines, PipedLines
from orchestrator.cli.chat_screen import ANSWERING, COMPACTING, Screen
from orchestrator.cli.output import one_line
from orchestrator.cli.reopening import reopened
from orchestrator.cli.running import cost_of, ending_of, exit_code
from orchestrator.cli.watching import watched
from orchestrator.events import OnEvent
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Result
from orchestrator.running.compacting import NOTHING_TO_COMPACT
from orchestrator.running.prompts import PromptArg
from orchestrator.running.session import Session
from orchestrator.task_groups import alongside
from orchestrator.waits import next_step

WARN_AT = Decimal("0.8")
_CEILING_POLL_SECONDS = 1
_QUESTION = "Run it? [y]es, or [n]o and a note for the model:"
_YES = re.compile(r"y(?:es)?(?::\s*(?P<note>.*))?", re.IGNORECASE | re.DOTALL)
_NO = re.compile(r"no?(?:[\s,.:;!]+(?P<note>.*))?", re.IGNORECASE | re.DOTALL)


class Turns:
    """The runner of a chat's turns.

    `exit_code` is that of the first turn that did not complete. `unread` is a line that answered no question.
    """

    def __init__(self, orch: Orchestrator, session: Session[Any, Any], lines: Lines, screen: Screen) -> None:
        self.session = session
        self.exit_code = 0
        self.unread: str | None = None
        self._orch = orch
        self._lines = lines
        self._screen = screen
        self._warned: set[str] = set()

    async def run(self, prompt: PromptArg | None) -> None:
        result = await self._watch(ANSWERING, lambda take: self.session.run(prompt, on_event=take))
        while await (self._decide_all(result.approvals) if result.approvals else self._reopened(result)):
            result = await self._watch(ANSWERING, lambda take: self.session.run(on_event=take))
        await self._conclude(result)

    async def compact(self) -> None:
        result = await self._watch(COMPACTING, lambda take: self.session.compact(on_event=take))
        while await self._reopened(result):
            result = await self._watch(COMPACTING, lambda take: self.session.compact(on_event=take))
        if result.text == NOTHING_TO_COMPACT:
            self._screen.tell(result.text)
        else:
            await self._conclude(result)

    async def warn_of_ceilings(self) -> None:
        """Warn, once for each ceiling, when most of it is spent."""
        for ceiling in await self.session.ceilings():
            if ceiling.id not in self._warned and 0 < ceiling.max_usd * WARN_AT <= ceiling.spent_usd:
                self._warned.add(ceiling.id)
                share = int(100 * ceiling.spent_usd / ceiling.max_usd)
                spent = f"{share}% of the ${ceiling.max_usd} ceiling is spent"
                self._screen.tell(f"warning: {spent}; ${ceiling.left_usd} is left.", "yellow")

    async def _watch(self, activity: str, work: Callable[[OnEvent], Awaitable[Result[Any]]]) -> Result[Any]:
        with self._screen.turn(activity) as show:
            async with alongside(self._keep_warning):
                result = await watched(work, show)
        await self.warn_of_ceilings()
        return result

    async def _keep_warning(self) -> None:
        """Poll the ceilings for warnings, since other sessions spend from a shared ceiling with no event here."""
        with suppress(OrchestratorError):  # The run meets the same fault, and reports it.
            while True:
                await anyio.sleep(_CEILING_POLL_SECONDS)
                await self.warn_of_ceilings()

    async def _reopened(self, result: Result[Any]) -> bool:
        async def ask(question: str) -> bool:
            return (await self._lines.reply(f"{question} [y/N]") or "").strip().lower() in ("y", "yes")

        return await reopened(self._orch.engine, [result], ask)

    async def _decide_all(self, approvals: tuple[Approval, ...]) -> bool:
        """Ask the user to decide each approval. Returns False if one is left waiting."""
        for approval in approvals:
            who = "Approval needed" if approval.session_id == self.session.id else "A sub-agent needs approval"
            self._screen.tell(f"{who}: {describe_call(approval)}", "yellow")
            if not await self._decide(approval):
                return False
        return True

    async def _decide(self, approval: Approval) -> bool:
        while (line := await self._lines.reply(_QUESTION)) is not None:
            answer = line.strip()
            # "Yes, but only half" must not approve the whole, so a yes takes its note only after a colon.
            if given := (approves := _YES.fullmatch(answer)) or _NO.fullmatch(answer):
                try:
                    await self._orch.decide(approval, approve=bool(approves), note=given["note"] or "")
                except TooLate:
                    self._screen.tell("The time to decide has run out, so the call is not run.", "yellow")
                return True
            if answer and isinstance(self._lines, PipedLines):
                self.unread = line
                break
        return False

    async def _conclude(self, result: Result[Any]) -> None:
        self.exit_code = self.exit_code or exit_code(result)
        if self._orch.engine.draining.is_set():
            return  # The chat is ending, and says its own last word.
        for warning in result.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._screen.tell(f"warning: {warning}", "yellow")
        if result.outcome == "cancelled":
            self._screen.tell("Cancelled. The session is kept, and /continue takes the turn up again.", "yellow")
        elif result.outcome == "awaiting_approval":
            self._screen.tell("The call still waits. /continue asks again; a new prompt drops it.", "yellow")
        elif result.outcome == "suspended":
            waiting = one_line(next_step(result.waits, None), 1_000)
            self._screen.tell(f"{waiting}\n/continue looks again; a new prompt ends the wait.", "yellow")
        elif result.message:
            message = result.message.replace(f"run: orchestrator resume {result.session_id}", "type /continue")
            message = message.replace("orchestrator run --from", "orchestrator chat --from")
            self._screen.tell(f"{ending_of(result)}: {message}", "red")
        line = f"cost {cost_of(result)}"
        if ceiling := min(await self.session.ceilings(), key=lambda each: each.left_usd, default=None):
            line += " · ceiling closed" if ceiling.closed else f" · ${ceiling.left_usd} left of ${ceiling.max_usd}"
        self._screen.tell(line)
