"""Running a command inside an orchestrator: signals, the wait for usage, and the result that it ends with."""

import argparse
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from actors.budget.accounts import Statement
from actors.cost import Cost
from actors.errors import RecordError
from actors.messages import Citation
from orchestrator.cli.opening import orchestrator_for_command
from orchestrator.cli.output import impatient_after, note, one_line, say, say_json
from orchestrator.cli.reopening import stopped_by_loss
from orchestrator.cli.signals import SIGNALS, receiving_signals
from orchestrator.cli.tracing import tracing_from_environment
from orchestrator.orchestrator import Orchestrator
from orchestrator.result import Ceiling, Outcome, Result, result_under
from orchestrator.running import opening
from orchestrator.running.alerts import log_alert
from orchestrator.running.engine import PATIENCE_SECONDS, Engine
from orchestrator.serialise import to_json
from orchestrator.task_groups import alongside

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from orchestrator.jobs.job import Job

EXIT_CODES: dict[Outcome, int] = {
    "completed": 0,
    "failed": 1,
    "budget_exhausted": 3,
    "cost_unknown": 4,
    "awaiting_approval": 5,
    "suspended": 6,
    "cancelled": 130,
}
DRAIN_SECONDS: float | None = None
_LAST_WORD_SECONDS = 1
_LOOK_UP_NOTICE_SECONDS = 1
_MAX_WARNINGS = 10
_MAX_URL_CHARACTERS = 2_000

_reporting: ContextVar[anyio.CancelScope] = ContextVar("reporting")


def add_drain_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drain-seconds",
        type=float,
        metavar="N",
        help="the longest wait for what is in flight when stopping (default: while a reply's bytes keep coming)",
    )


def run_with_orchestrator(
    command: Callable[[Orchestrator], Awaitable[int]],
    drain_seconds: float | None = None,
    *,
    is_service: bool = False,
    has_tools: bool = True,
) -> int:
    """The command's exit code.

    Ctrl-C and SIGTERM end its runs as `cancelled` and wait for the usage of what is in flight; a second signal ends
    that wait. A command that still hasn't returned is then cancelled, and this raises `KeyboardInterrupt`. Inside
    `until_reported`, only a third signal does that. A service lets tools finish too, since one that is cut short is
    not run again.
    """
    seconds = DRAIN_SECONDS if drain_seconds is None else drain_seconds
    with tracing_from_environment() as tracing:
        code = anyio.run(_run, command, tracing, seconds, is_service, has_tools)
    if code is None:
        raise KeyboardInterrupt
    return code


@contextmanager
def until_reported() -> Iterator[None]:
    """Wrap runs and the printing of their results. A signal ends the runs, however long a fan-out takes to stop."""
    with _reporting.get():
        yield


def waiting_for(what: str, seconds: float | None) -> str:
    """The start of a sentence that says how long a drain waits."""
    if seconds is None:
        return f"Waiting for {what}, with up to {PATIENCE_SECONDS} s between bytes"
    return f"Waiting up to {seconds:g} s for {what}"


async def _run(
    command: Callable[[Orchestrator], Awaitable[int]],
    tracing: "TracerProvider | None",
    seconds: float | None,
    is_service: bool,
    has_tools: bool,
) -> int | None:
    code, working = None, anyio.CancelScope()
    _reporting.set(anyio.CancelScope(shield=True))
    with receiving_signals() as signals, impatient_after(SIGNALS) as patience, anyio.CancelScope() as whole:
        on_alert = log_alert if is_service else None
        orch = orchestrator_for_command(drain_seconds=seconds, tracer_provider=tracing, on_alert=on_alert)

        async def listen() -> None:
            await anext(signals)
            if orch.is_open:
                await _obey(signals, orch.engine, working, seconds, is_service, has_tools)
            whole.cancel()  # It may be waiting for the record to open.

        async with alongside(listen), orch:
            with working:
                code = await command(orch)
    return EXIT_CODES["cancelled"] if patience.ran_out else code


async def _obey(
    signals: AsyncIterator[int],
    engine: Engine,
    working: anyio.CancelScope,
    seconds: float | None,
    is_service: bool,
    has_tools: bool,
) -> None:
    """Handle the shutdown, from the first signal on."""

    async def say_waiting() -> None:
        await anyio.sleep(0.1)
        if not is_service:
            note(f"Stopping. {waiting_for('the usage of requests in flight', seconds)}; Ctrl-C again gives up.")
        elif not has_tools:
            note(f"Stopping. {waiting_for('replies in flight', seconds)}; a second signal cuts them.")
        elif seconds is None:
            tools = f"and up to {PATIENCE_SECONDS} s for tools"
            note(f"Stopping. {waiting_for('replies in flight', None)}, {tools}; a second signal cuts them.")
        else:
            note(f"Stopping. {waiting_for('replies and tools', seconds)}; a second signal cuts them.")

    async def stop(wait_seconds: float | None) -> None:
        async with anyio.create_task_group() as slow:
            if wait_seconds != 0:
                slow.start_soon(say_waiting)
            await engine.drain(wait_seconds)
            slow.cancel_scope.cancel()
        working.deadline = anyio.current_time() + _LAST_WORD_SECONDS

    if not is_service:
        engine.interrupt()
    if sys.stderr.isatty():
        note("")  # Ends the line that has the terminal's ^C.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop, seconds)
        await anext(signals)
        tasks.start_soon(stop, 0)
        await anext(signals)
        _reporting.get().shield = False
        working.cancel()


async def settled(orch: Orchestrator, results: Sequence[Result[Any]]) -> list[Result[Any]]:
    """The results, with their cost once every request has ended. The orchestrator runs nothing after this."""
    if all(result.cost_status == "known" and not stopped_by_loss(result) for result in results):
        return list(results)
    engine, reasons = orch.engine, {result.cost_reason for result in results}

    async def say_why(was_stopping: bool) -> None:
        await anyio.sleep(_LOOK_UP_NOTICE_SECONDS)
        if not was_stopping and "billing_evidence_missing" in reasons and "usage_pending" not in reasons:
            note("Waiting for usage that may still come from the provider; Ctrl-C twice gives up.")

    with anyio.CancelScope(shield=True):
        if not engine.draining.is_set() and "usage_pending" in reasons:
            note("Waiting for the usage of requests in flight; Ctrl-C twice gives up.")
        async with alongside(partial(say_why, engine.draining.is_set())):
            await orch.drain()
        try:
            tree = (await opening.find_row(orch.engine, results[0].session_id)).tree
            statements = await engine.budget.statements([(tree, result.session_id) for result in results])
        except RecordError as error:  # The results stand as they are, with no cost that the record didn't give.
            note(f"warning: {error}")
            return list(results)
    return [_brought_up_to_date(result, statement) for result, statement in zip(results, statements, strict=True)]


def _brought_up_to_date(result: Result[Any], statement: Statement) -> Result[Any]:
    """Update a result from a later statement. Usage that was looked up may have reopened the ceiling that stopped
    it."""
    if stopped_by_loss(result) and statement.ceilings and not any(ceiling.closed for ceiling in statement.ceilings):
        message = "A request was lost, and has been settled since, so the ceiling is open again. To go on, run: "
        result = replace(result, message=f"{message}orchestrator resume {result.session_id}")
    return result_under(result, statement)


async def shared_ceiling(orch: Orchestrator, child_id: str) -> Ceiling | None:
    """Of the ceilings that a child shares with its siblings, a closed one, or else the one with least left."""
    try:
        statement = await orch.engine.budget.statement(*await opening.find_account(orch.engine, child_id))
    except RecordError:
        return None
    shared = [Ceiling.of(state) for state in statement.ceilings if state.account != child_id]
    return min(shared, key=lambda ceiling: (not ceiling.closed, ceiling.left_usd), default=None)


def exit_code(result: Result[Any]) -> int:
    return EXIT_CODES[result.outcome]


def print_result(result: Result[Any], output_format: str, *, streamed: bool = False) -> None:
    """Print a result. `streamed` says that the answer is on the screen already."""
    if output_format == "json":
        say_json(result)
    elif output_format == "stream-json":
        say_json({"session_id": result.session_id, "result": result, "type": "finished"})
    else:
        if not streamed and (answer := answer_of(result)):
            say(answer, end="" if answer.endswith("\n") else "\n")
        for line in source_lines(result.citations):
            note(line)
        print_warnings([result])
        if result.outcome != "completed":
            note(f"{ending_of(result)}: {result.message}")
        note(cost_line(result))


def source_lines(citations: Iterable[Citation]) -> list[str]:
    """A line for each cited page. The address comes first, since a page chooses its own title."""
    titles = {each.url: each.title for each in citations}
    return [
        f"source: {one_line(url, _MAX_URL_CHARACTERS)}{f' ({one_line(title, 100)})' * bool(title)}"
        for url, title in titles.items()
    ]


def print_warnings(results: Sequence[Result[Any]]) -> None:
    """Print the first few distinct warnings. A fan-out's children mostly have the same ones."""
    warnings = list(dict.fromkeys(warning for result in results for warning in result.warnings))
    for warning in warnings[:_MAX_WARNINGS]:
        note(f"warning: {warning}")
    if len(warnings) > _MAX_WARNINGS:
        note(f"warning: and {len(warnings) - _MAX_WARNINGS:,} more. --output-format json gives them all.")


def answer_of(result: Result[Any]) -> str:
    return result.text if result.output is None else to_json(result.output).decode()


def ending_of(result: Result[Any]) -> str:
    return result.outcome if result.reason in (None, result.outcome) else f"{result.outcome} ({result.reason})"


def cost_line(result: Result[Any]) -> str:
    usage = result.usage
    tokens = f"{usage.total_tokens - usage.output_tokens:,} tokens in, {usage.output_tokens:,} out"
    if usage.web_searches:
        tokens += f" · {usage.web_searches:,} web search{'es' * (usage.web_searches > 1)}"
    ceiling = "" if result.max_usd is None else f" · ceiling ${result.max_usd}"
    return f"cost {cost_of(result)}{ceiling} · {tokens} · session {result.session_id}"


def cost_of(result: "Result[Any] | Job | Cost") -> str:
    usd, reason = (result.usd, result.reason) if isinstance(result, Cost) else (result.cost_usd, result.cost_reason)
    if usd is not None:
        return f"${usd}"
    bounds: list[tuple[str, Decimal | None]] = [("at least", result.known_usd), ("at most", result.upper_bound_usd)]
    return f"unknown ({reason})" + "".join(f", {word} ${bound}" for word, bound in bounds if bound)
