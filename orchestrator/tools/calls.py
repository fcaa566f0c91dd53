"""Running the tool calls of one reply: in parallel, at most once, and only with the approvals that they need."""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

import anyio

from actors.context.estimate import clip
from actors.context.transcript import Approved, Deferred
from actors.errors import RecordError, ShuttingDown
from actors.messages import Tier, ToolCall, ToolResult, clean_text, lowest
from orchestrator import approvals
from orchestrator.approvals import Approval
from orchestrator.events import ToolCalled, ToolReturned
from orchestrator.pricing.keys import Keyring
from orchestrator.redaction import Secrets, environment_secrets, without_own_keys
from orchestrator.result import Stopped
from orchestrator.running.engine import now_ms
from orchestrator.running.run import Run
from orchestrator.tools.mcp import McpServer
from orchestrator.tools.tool import Tool, ToolContext, ToolError, ToolOutput

MAX_PARALLEL_CALLS = 32
MAX_RESULT_TOKENS = 25_000

_MAY_HAVE_RUN = "This call was interrupted. It may or may not have taken effect, and it was not run again."
_INHERITED = "This call is the parent session's, and its result goes there. You are a fork: do only the task below."
_NOT_RUN = "This call was not run: the user moved on without approving it."


class ApprovalsPending(Exception):
    """Raised by an idempotent tool whose own sub-agents wait. The call stays open, and runs again on resume."""

    def __init__(self, waiting: list[Approval]) -> None:
        self.waiting = waiting


class Calls:
    def __init__(self, run: Run, deps: object) -> None:
        self._run = run
        self._deps = deps
        self._waiting: list[Approval] = []
        self._error: Exception | None = None
        self._secrets: Secrets | None = None

    def close_inherited(self) -> None:
        """A fork made in the middle of a turn never runs its parent's calls."""
        if self._run.journal.reply_position < 0:
            for call in self._run.transcript.open_calls:
                self._run.add(ToolResult(call.id, call.name, _INHERITED, tier="operator"))

    async def drop_open(self) -> None:
        """Answer what a new prompt would otherwise leave hanging."""
        run = self._run
        for call in run.transcript.open_calls:
            state = run.transcript.call_states.get(call.id)
            if isinstance(state, Deferred):
                run.write(partial(approvals.close, approval_id=state.approval_id, decision="withdrawn"))
            text = _NOT_RUN if isinstance(state, Deferred) else _MAY_HAVE_RUN
            run.add(ToolResult(call.id, call.name, text, is_error=True, tier="operator"))

    async def run(self, window_tokens: int, *, fresh: bool) -> None:
        """`fresh` calls came in this run, so none of them can have run before."""
        run = self._run
        calls = run.transcript.open_calls
        if not calls:
            return
        # All of one turn's results together leave most of the window free.
        max_tokens = max(32, min(MAX_RESULT_TOKENS, window_tokens // (4 * len(run.transcript.calls))))
        work = partial(self._work_through, iter(calls), run.tier, max_tokens, fresh)
        if len(calls) == 1:
            await work()
        else:
            async with anyio.create_task_group() as workers:
                for _ in range(min(len(calls), MAX_PARALLEL_CALLS)):
                    workers.start_soon(work)
        if self._error:
            raise self._error
        if waiting := tuple(self._waiting):
            message = (
                f"{waiting[0].tool} needs approval. Run: orchestrator approvals approve {waiting[0].id}, "
                f"then: orchestrator resume {run.id}"
            )
            raise Stopped("awaiting_approval", waiting[0].tool, message, approvals=waiting)

    async def _work_through(self, calls: Iterator[ToolCall], tier: Tier, max_tokens: int, fresh: bool) -> None:
        run = self._run
        for call in calls:
            tool = run.kit.tools.get(call.name)
            context = ToolContext(self._deps, run.session, call.id, tier, 2 * max_tokens)
            try:
                work, tracer = self._call(call, tool, context, fresh), run.engine.tracer
                output = await (tracer.tool(run, call, tool, work) if tracer else work)
            except ApprovalsPending as pending:
                self._waiting += pending.waiting
                continue
            except (RecordError, ShuttingDown, Stopped) as error:
                self._error = error
                continue
            except ToolError as error:
                output = ToolOutput(str(error), is_error=True)
            except (Exception, SystemExit) as error:  # As when a tool calls a library's command line.
                output = ToolOutput(f"{type(error).__name__}: {error}", is_error=True)
            text = clip(self._without_keys(clean_text(output.text)), max_tokens)
            result_tier = lowest(tool.trust if tool else "operator", output.tier or "operator")
            run.add(ToolResult(call.id, call.name, text, output.is_error, result_tier, output.pinned))
            if run.is_watched:
                run.emit(ToolReturned(run.id, call.id, call.name, text, output.is_error))

    async def _call(self, call: ToolCall, tool: Tool[Any] | None, context: ToolContext[Any], fresh: bool) -> ToolOutput:
        run = self._run
        state = run.transcript.call_states.get(call.id)
        if run.is_watched:
            run.emit(ToolCalled(run.id, call.id, call.name, call.arguments))
        if isinstance(state, Deferred):
            await self._follow_decision(state)
        elif not fresh and not (tool and tool.idempotent):
            return ToolOutput(_MAY_HAVE_RUN, is_error=True)
        if tool is None:
            raise ToolError(f"There is no tool named {call.name}. The tools are: {', '.join(run.kit.tools) or 'none'}.")
        arguments = tool.parse(call.arguments)
        if state is None and tool.needs_approval(context, arguments):
            approval = Approval(f"a_{secrets.token_hex(8)}", run.id, call.name, call.arguments, now_ms())
            run.write(partial(approvals.ask, approval=approval))
            run.add(Deferred(call.id, approval.id))
            raise ApprovalsPending([approval])
        return await tool.run(context, arguments)

    async def _follow_decision(self, state: Deferred) -> None:
        """Returns only if the call is approved, and only once the record says that it may have run."""
        run = self._run
        found = (await run.consult(partial(approvals.look_up, approval_id=state.approval_id))).worked
        approval, decision, note = found or (None, "withdrawn", "")
        if approval and decision is None:
            raise ApprovalsPending([approval])
        if decision != "approved":
            raise ToolError(f"The user denied this call. {note}".strip())
        run.add(Approved(state.call_id))
        await run.consult()

    def _without_keys(self, text: str) -> str:
        if self._secrets is None:
            engine = self._run.engine
            trust, servers = engine.adapters.trust, [it for it in self._run.agent.tools if isinstance(it, McpServer)]
            values = [*environment_secrets(), *engine.secrets, *engine.adapters.record.secrets]
            values += trust.secrets if isinstance(trust, Keyring) else ()
            self._secrets = Secrets([*values, *(value for server in servers for value in server.secrets())])
        return self._secrets.remove(without_own_keys(text))
