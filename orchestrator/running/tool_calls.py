"""Running the tool calls of one reply: in parallel, at most once, and only with the approvals that they need."""

from collections import deque
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, cast

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from actors.context.transcript import Approved, Deferred, Postponed
from actors.errors import CallerFault, RecordError, ShuttingDown, WrongThread
from actors.messages import Tier, ToolCall, ToolResult, lowest, text_with_labels
from orchestrator.errors import UnreadableResult
from orchestrator.events import ToolCalled, ToolReturned
from orchestrator.hooks import Veto
from orchestrator.mcp.server import McpServer
from orchestrator.record import waits
from orchestrator.record.waits import Status
from orchestrator.redaction import Secrets, without_own_keys
from orchestrator.result import Stopped
from orchestrator.running import stops
from orchestrator.running.authorising import given_secrets, own_secrets
from orchestrator.running.deps import checked_deps
from orchestrator.running.known_secrets import known_secrets
from orchestrator.running.open_calls import MAY_HAVE_RUN, TAKEN_OVER
from orchestrator.running.run import CallUnderWay, Run, calling
from orchestrator.running.specialists import parts_of_team
from orchestrator.running.tool_hooks import HookedCall
from orchestrator.running.waiting import CallWaits, follow, move_on, put_off, result_of, stopped_for
from orchestrator.task_groups import first_cause, is_fault, ungrouped
from orchestrator.threads import thread_owner
from orchestrator.tools.nested_json import unquoted
from orchestrator.tools.results import fitting_beside, shown_parts
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput
from orchestrator.waits import Suspend, Wait

MAX_PARALLEL_CALLS = 32
MAX_RESULT_TOKENS = 25_000

_BROKEN = "This call may have taken effect, but a fault in the tool's code lost its result."


class ToolCalls:
    """The runner of one run's tool calls."""

    def __init__(self, run: Run) -> None:
        self._hidden: Collection[str] = ()
        self._run = run
        self._deps: object = None
        self._has_checked_deps = False
        self._waiting: tuple[Wait, ...] = ()
        self._notes: dict[str, str] = {}
        self._change_waits = False
        self._error: Exception | None = None
        self._secrets: Secrets | None = None
        self._given_secrets: tuple[str, ...] = ()

    def check_deps(self) -> None:
        """Call it before a request is sent or a tool runs. Giving a finished answer again needs no deps."""
        if not self._has_checked_deps:
            run = self._run
            self._deps, self._has_checked_deps = checked_deps(run.state.agent, run.resolved, run.deps), True

    async def run(self, window_tokens: int, *, fresh: bool) -> None:
        """Run the transcript's open calls. `fresh` calls came in this run, so none of them can have run before."""
        if calls := self._run.transcript.open_calls:
            await self.run_some(calls, window_tokens, fresh=fresh)

    async def run_some(self, calls: list[ToolCall], window_tokens: int, *, fresh: bool) -> None:
        self.check_deps()
        run, unstarted = self._run, deque(calls)
        self._hidden = run.transcript.reply.hidden_tools if run.transcript.reply else ()
        # All of one turn's results together leave most of the window free.
        max_tokens = max(32, min(MAX_RESULT_TOKENS, window_tokens // (4 * len(run.transcript.calls))))
        answer = partial(self._answer, tier=run.transcript.tier, max_tokens=max_tokens, fresh=fresh)
        try:
            while unstarted and not self._error:
                if not run.engine.starts_tools:
                    raise stops.cancelled(run.id, "shutting_down")
                await checkpoint_if_cancelled()
                if len(unstarted) == 1 or self._goes_alone(unstarted[0]):
                    await answer(unstarted.popleft())
                else:
                    await self._run_together(unstarted, answer)
        finally:
            for call in unstarted if fresh and run.engine.budget.is_open else ():
                run.add(Postponed(call.id))
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback refers back to this, and the run would then wait for the collector.
        if self._waiting:
            await run.budget.report()  # No one is told of a wait that couldn't be stored.
            raise stopped_for(run, [*self._waiting])

    def _goes_alone(self, call: ToolCall) -> bool:
        tool = self._run.resolved.tools.get(call.name)
        return tool is not None and tool.alone

    async def _run_together(self, unstarted: deque[ToolCall], answer: Callable[[ToolCall], Awaitable[None]]) -> None:
        """The calls up to the next that goes alone."""

        async def work() -> None:
            await checkpoint_if_cancelled()
            while unstarted and not self._goes_alone(unstarted[0]):
                await answer(unstarted.popleft())

        with ungrouped():
            async with anyio.create_task_group() as workers:
                for _ in range(min(len(unstarted), MAX_PARALLEL_CALLS)):
                    workers.start_soon(work)

    async def _answer(self, call: ToolCall, tier: Tier, max_tokens: int, fresh: bool) -> None:
        run = self._run
        tool = None if call.name in self._hidden else run.resolved.tools.get(call.name)
        context = ToolContext(
            self._deps, run.session, call.id, tier, 2 * max_tokens, run.row.allowance_id, run.transcript
        )
        token = calling.set(caller := CallUnderWay(run, tier, call.id))
        owner_token = thread_owner.set(run.state.top_session_id)
        hooked = HookedCall(run.hooks, context, call, tool) if run.hooks and run.hooks.see_tools else None
        try:
            work = partial(self._call, call, tool, context, fresh, hooked)
            output = await (hooked.around(work) if hooked else work())
        except CallWaits as pending:
            self._waiting += tuple(pending.waiting)
            self._change_waits |= self._goes_alone(call)
            if of_sub_agents := tuple(each.id for each in pending.waiting if each.session_id != run.id):
                run.add(Postponed(call.id, of_sub_agents))
            return
        except (CallerFault, RecordError, ShuttingDown, Stopped) as error:
            self._error = error
            return
        except BaseException as error:
            if not is_fault(error):
                raise
            output = self._failed(call, first_cause(error))
        finally:
            thread_owner.reset(owner_token)
            calling.reset(token)
        if note := self._notes.pop(call.id, None):
            output = _with_note(output, note)
        try:
            output = await hooked.changed_output(output) if hooked else output
        except CallerFault as fault:
            self._error, output = fault, ToolOutput(_BROKEN, is_error=True)
        output = fitting_beside(output, run.transcript.call_states.values())
        parts = shown_parts(output, self._without_keys, max_tokens)
        result_tier = lowest(tool.trust if tool else "operator", output.tier or "operator", caller.heard)
        move_on(run, ToolResult(call.id, call.name, parts, output.is_error, result_tier, output.pinned))
        if run.is_watched:
            run.emit(ToolReturned(run.id, call.id, call.name, text_with_labels(parts), output.is_error))

    def _failed(self, call: ToolCall, cause: BaseException) -> ToolOutput:
        if isinstance(cause, UnreadableResult | WrongThread):  # Only its developer can mend it.
            self._error = Stopped("failed", "broken_tool", f"Tool {call.name} needs a fix. {cause}")
            return ToolOutput(_BROKEN, is_error=True)
        told = str(cause) if isinstance(cause, ToolError | Veto) else f"{type(cause).__name__}: {cause}"
        return ToolOutput(told, is_error=True)

    async def _call(
        self, call: ToolCall, tool: Tool[Any] | None, context: ToolContext[Any], fresh: bool, hooked: HookedCall | None
    ) -> ToolOutput:
        run = self._run
        state = run.transcript.call_states.get(call.id)
        if run.is_watched:
            run.emit(ToolCalled(run.id, call.id, call.name, call.arguments))
        was_put_off = isinstance(state, Deferred | Postponed)
        if not (fresh or was_put_off or (tool and tool.idempotent)):
            return ToolOutput(MAY_HAVE_RUN, is_error=True)
        wait_id = state.wait_id if isinstance(state, Deferred | Approved) else ""
        found = await self._settled(wait_id) if wait_id else None
        if found and found.wait.kind == "suspension":
            if isinstance(state, Deferred) and state.approved_by:
                look_up = partial(waits.look_up, trust=run.engine.adapters.trust, wait_id=state.approved_by)
                self._notes[call.id] = approval.text if (approval := await run.transact(look_up)) else ""
            return result_of(found)
        is_void = found is not None and found.is_damaged and found.wait.state != "denied"  # Its time limit is in doubt.
        approved = _approved(found) if found and not is_void else None
        if tool is None:
            names = ", ".join(name for name in run.resolved.tools if name not in self._hidden)
            raise ToolError(f"There is no tool named {call.name}. The tools are: {names or 'none'}.")
        written = unquoted(call.arguments, tool.spec.parameters)
        arguments = tool.parse(written)
        spellings = [written, call.arguments]
        if hooked and (changed := await self._before_tool(hooked, call, written, fresh)):
            written, arguments, spellings = changed, tool.parse(changed), [changed]
        # The transcript has no seal, so the call must be the very one that the person saw.
        is_another = approved and (approved.tool != call.name or approved.arguments not in spellings)
        if is_void or is_another or (not approved and tool.needs_approval(context, arguments)):
            seconds = tool.approval_seconds or run.agent.approval_seconds
            asked = await follow(run, put_off(run, replace(call, arguments=written), "approval", seconds))
            raise CallWaits([asked.wait]) if asked else ToolError(TAKEN_OVER)
        if tool.alone and self._change_waits:
            if fresh:
                run.add(Postponed(call.id))
            raise CallWaits([])
        if isinstance(state, Deferred | Postponed):  # The record must stop saying that it hasn't run before it does.
            move_on(run, Approved(call.id, wait_id))
            try:
                await run.budget.report()
                await checkpoint_if_cancelled()
            except BaseException:
                if run.engine.budget.is_open:
                    run.add(state)  # It hasn't begun after all, so the next run may start it.
                raise
        if found:
            self._notes[call.id] = found.text
        try:
            return await tool.run(context, arguments)
        except (Suspend, BaseExceptionGroup) as error:
            seconds, key = _suspension_in(error)
        key = key and self._without_keys(key)
        wait_id = put_off(run, replace(call, arguments=written), "suspension", seconds, key, wait_id)
        return result_of(await self._settled(wait_id))  # Its delivery may have come already.

    async def _before_tool(self, hooked: HookedCall, call: ToolCall, written: str, fresh: bool) -> str | None:
        try:
            return await hooked.changed_arguments(written)
        except BaseException as error:
            if fresh and not isinstance(error, Veto) and self._run.engine.budget.is_open:
                self._run.add(Postponed(call.id))  # It hasn't begun, so the next run may start it.
            raise

    async def _settled(self, wait_id: str) -> Status:
        """The status of a wait that has ended. Raises unless it has, and its call is this session's to go on with."""
        run = self._run
        if (found := await follow(run, wait_id)) is None:  # It was erased with the session that took it over.
            raise ToolError(TAKEN_OVER)
        wait = found.wait
        if wait.session_id != run.id and not (wait.kind == "approval" and wait.state in ("denied", "expired")):
            raise ToolError(TAKEN_OVER)
        if found.is_damaged and wait.kind == "suspension":
            message = (
                f"The record of what {wait.tool} waits for ({wait.id}) doesn't match its seal. Check the HMAC key, or "
                "restore the record. A new prompt drops the call."
            )
            raise Stopped("failed", "unverified_record", message)
        if wait.state == "waiting" and not found.is_damaged:
            raise CallWaits([wait])
        return found

    def _without_keys(self, text: str) -> str:
        run, given = self._run, given_secrets(self._run)
        if self._secrets is None or given != self._given_secrets:
            servers = [it for it in parts_of_team(run.state.agent) if isinstance(it, McpServer)]
            others = (*own_secrets(run), *(value for it in servers for value in it.secrets()))
            self._secrets, self._given_secrets = known_secrets(run.engine, others), given
        return self._secrets.remove(without_own_keys(text))


def _suspension_in(error: Suspend | BaseExceptionGroup[BaseException]) -> tuple[float | None, str | None]:
    """The seconds and key of a tool's `Suspend`. Any other error in its task group is raised, so a wait hides none."""
    if isinstance(error, BaseExceptionGroup) and (others := error.split(Suspend)[1]):
        raise others from None
    asked_for = cast(Suspend, first_cause(error))
    return asked_for.seconds, asked_for.key


def _approved(found: Status) -> Wait:
    """Return the wait if it was approved. Otherwise raise a `ToolError` that tells the model why not."""
    if found.wait.state == "expired":
        raise ToolError("This call was not run: no one approved it before its time ran out.")
    if found.wait.state != "approved":
        raise ToolError(f"The user denied this call. {found.text}".strip())
    return found.wait


def _with_note(output: ToolOutput, note: str) -> ToolOutput:
    return output.with_parts([*output.parts, f"[The user approved this call, with a note: {note}]"])
