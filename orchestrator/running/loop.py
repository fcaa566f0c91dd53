"""The agent loop: assemble, ask, run tools, repeat."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from actors.context.briefing import Briefing
from actors.context.transcript import GO_ON
from actors.errors import UsageError
from actors.messages import Prompt, Tier, ToolResults
from orchestrator.agent import Agent, label
from orchestrator.events import HandedOver, Started
from orchestrator.hooks import Veto
from orchestrator.record import sessions
from orchestrator.result import Stopped
from orchestrator.running import stops
from orchestrator.running.authorising import learn_key
from orchestrator.running.handoff import acting_agent
from orchestrator.running.job_ceilings import stop_if_replaced
from orchestrator.running.open_calls import drop_open, settle_inherited
from orchestrator.running.output import InvalidOutput, OutputType, output_type
from orchestrator.running.prompts import DocumentArg, ImageArg, PromptArg, begin_prompt
from orchestrator.running.question import Answered
from orchestrator.running.replies import Replies
from orchestrator.running.run import Body, Run
from orchestrator.running.run_hooks import check_answer, checked_prompt, instructions_from
from orchestrator.running.tool_calls import ToolCalls
from orchestrator.running.warnings import warnings_of
from orchestrator.settings import ModelSettings
from orchestrator.threads import in_source_thread

MAX_FAILED_TURNS = 6
MAX_OUTPUT_RETRIES = 2
MAX_EMPTY_RETRIES = 2

_WAS_EMPTY = Prompt(
    "Your reply had no text and no tool call. Go on with the task, or give your answer.", automatic=True
)
_HAS_MONEY_AGAIN = Prompt(
    "You have a new budget. Go on with the task where you stopped, with tools as needed, then answer in full.",
    automatic=True,
)


def prompted_body(
    agent: Agent[Any, Any],
    text: PromptArg | None,
    output: type[Any] | Mapping[str, Any] | None,
    images: Sequence[ImageArg],
    trust: Tier,
    once: bool,
    documents: Sequence[DocumentArg] = (),
    settings: ModelSettings | None = None,
) -> Body:
    """What a run with this prompt does. The arguments are those of `Session.run`, and are checked now."""
    typed = output_of(agent, output)
    if not isinstance(settings, ModelSettings | None):
        raise UsageError(f"settings must be a ModelSettings, such as ModelSettings(top_p=0.9). Got {settings!r:.80}.")
    prompt = begin_prompt(text, typed, trust, images, documents)
    go = partial(run_agent, once=once, output=typed, settings=settings)
    return partial(_with_files, go, prompt, once) if callable(prompt) else partial(go, prompt=prompt)


async def _with_files(go: Callable[..., Awaitable[None]], read: Callable[[], Prompt], once: bool, run: Run) -> None:
    """Read the prompt's files inside the run, so that `cancel()` works meanwhile. A repeated call skips them."""
    await go(run, prompt=None if once and run.journal.prompted else await in_source_thread(read))


def output_of(agent: Agent[Any, Any], output: type[Any] | Mapping[str, Any] | None) -> OutputType[Any] | None:
    kind = agent.output if output is None else output
    return None if kind is None else output_type(kind)


async def run_agent(
    run: Run,
    prompt: Prompt | None,
    once: bool,
    output: OutputType[Any] | None,
    gathered: Briefing | None = None,
    wrap_up: bool | None = None,
    settings: ModelSettings | None = None,
) -> None:
    loop = Loop(run, output, settings, wrap_up=run.agent.wrap_up if wrap_up is None else wrap_up)
    prompt = None if once and run.journal.prompted else prompt
    try:
        await (loop.go_in_time if run.agent.max_seconds else loop.go)(prompt, gathered)
    except BaseException as error:
        with suppress(Veto, Stopped):  # The text is withheld, and the caller must still learn why the run stopped.
            await check_answer(run, output, may_ask=isinstance(error, Stopped))
        raise
    else:
        await check_answer(run, output, may_ask=True)
    finally:
        run.warnings += warnings_of(run.resolved, run.transcript)


class Loop:
    """One run of an agent, from its prompt to its answer."""

    def __init__(
        self, run: Run, output: OutputType[Any] | None, settings: ModelSettings | None, *, wrap_up: bool
    ) -> None:
        self._run = run
        self._first_agent = run.state.agent
        self._output = output
        self._settings = settings
        self._wraps_up = wrap_up
        self._replies = self._new_replies()
        self._calls = ToolCalls(run)
        self._output_retries = 0
        self._empty_retries = 0
        if output:
            run.show_partial_outputs(output.schema)

    async def go(self, prompt: Prompt | None, gathered: Briefing | None) -> None:
        """Returns when the agent has answered. Every other ending raises `Stopped`."""
        run, agent = self._run, self._run.agent
        self._stop_if_interrupted()
        await self._begin(prompt, gathered)
        turns = failed_turns = 0
        while not self._has_answer():
            if turns == agent.max_turns:
                raise stops.limit_reached(run.id, "max_turns", turns)
            if agent.max_tokens and self._replies.model_call.tokens >= agent.max_tokens:
                raise stops.limit_reached(run.id, "max_tokens", agent.max_tokens)
            await self._prepare()
            answered = await self._replies.ask()
            turns += 1
            if answered.reply.calls:
                self._empty_retries = 0
                await self._calls.run(self._replies.model_call.target().window_tokens, fresh=True)
            self._stop_if_interrupted()
            self._check(answered)
            failed_turns = failed_turns + 1 if self._all_calls_failed() else 0
            if failed_turns == MAX_FAILED_TURNS:
                message = f"Every tool call failed for {failed_turns} turns in a row. See the session's messages."
                raise Stopped("failed", "repeated_tool_errors", message)

    async def go_in_time(self, prompt: Prompt | None, gathered: Briefing | None) -> None:
        seconds = self._run.agent.max_seconds or 0
        with anyio.move_on_after(seconds):
            return await self.go(prompt, gathered)
        raise stops.limit_reached(self._run.id, "max_seconds", seconds)

    def _new_replies(self) -> Replies:
        return Replies(self._run, self._output, self._settings, wrap_up=self._wraps_up)

    async def _prepare(self) -> None:
        """Prepare for a request. Repeating a finished answer skips this, as it needs no deps and no instructions."""
        run = self._run
        if (agent := acting_agent(self._first_agent, run.transcript)) is not run.agent:
            await run.become(agent)
            run.emit(HandedOver(run.id, label(agent)))
            tokens = self._replies.model_call.tokens
            self._replies, self._calls = self._new_replies(), ToolCalls(run)
            self._replies.model_call.tokens = tokens
            await self._replies.brief()
        self._calls.check_deps()
        if self._replies.instructions is None and callable(agent.instructions):
            self._replies.instructions = await instructions_from(run, agent.instructions)
            await self._replies.brief()

    def _stop_if_interrupted(self) -> None:
        """A reply that lands after Ctrl-C is kept for the next run, and the run goes no further."""
        if self._run.engine.interrupted:
            raise stops.cancelled(self._run.id, "shutting_down")

    async def _begin(self, prompt: Prompt | None, gathered: Briefing | None) -> None:
        run = self._run
        if prompt is None and run.transcript.history is None:
            raise UsageError(f"Session {run.id} has nothing to continue. Give it a prompt.")
        if prompt or run.transcript.open_calls or run.transcript.awaits_reply:
            stop_if_replaced(run)
        if prompt or run.transcript.open_calls:
            self._calls.check_deps()
        if run.transcript.open_calls:
            await learn_key(run, self._replies.model_call.target())
        window_tokens = self._replies.model_call.target().window_tokens
        prompt = prompt and await checked_prompt(run, prompt)
        run.emit(Started(run.id, prompt.text if prompt else None))
        run_calls = partial(self._calls.run_some, window_tokens=window_tokens, fresh=False)
        await settle_inherited(run, run_calls, has_prompt=prompt is not None)
        if prompt:
            if run.transcript.awaits_reply:
                run.budget.write(partial(sessions.drop_set_aside, session_id=run.id))
            await drop_open(run, run_calls)
            await self._replies.brief(prompt, gathered)
            if not run.journal.prompted:
                run.budget.write(partial(sessions.set_title, session_id=run.id, title=prompt.text[:80]))
            run.add(prompt)
        else:
            took_reply = run.transcript.awaits_reply and await run.take_set_aside()
            if took_reply and run.transcript.open_calls:
                await learn_key(run, self._replies.model_call.target())
            await self._replies.brief(None, gathered)
            run.text = run.transcript.answer
            await self._calls.run(window_tokens, fresh=took_reply)

    def _check(self, answered: Answered) -> None:
        if answered.closed:
            raise answered.closed
        if answered.reply.stop == "length":
            if answered.shortfall:
                raise stops.out_of_money(self._run.id, answered.shortfall.ceiling, answered.shortfall)
            cap = self._replies.model_call.target().max_output_tokens
            raise stops.limit_reached(self._run.id, "max_output_tokens", cap)
        if answered.reply.stop == "error":
            raise Stopped("failed", "provider_error", "The provider ended the reply early. Resume to go on.")

    def _has_answer(self) -> bool:
        """Whether the last message is a finished answer. A reply that is not gets the prompt that it needs."""
        run = self._run
        if (last := run.transcript.reply) is None:
            return False
        if run.transcript.is_wrapped_up:
            if run.journal.reply_position >= 0:  # It is this session's own, whose ceiling can't have grown.
                raise self._replies.wrapped_up()
            run.add(_HAS_MONEY_AGAIN)
            return False
        if last.stop == "refusal":
            raise Stopped("failed", "refusal", "The model or its provider refused to answer. Change the prompt.")
        if last.stop != "end":
            run.add(GO_ON)
            return False
        if not last.text.strip():
            run.add(_WAS_EMPTY)
            self._empty_retries += 1
            if self._empty_retries > MAX_EMPTY_RETRIES:
                message = (
                    f"The model gave {self._empty_retries} replies in a row with no text and no tool call. "
                    f"Try another model, or run: orchestrator resume {run.id}"
                )
                raise Stopped("failed", "empty_reply", message)
            return False
        try:
            run.output = self._output.read(run.text, last) if self._output else None
        except InvalidOutput as error:
            run.add(Prompt(f"{error}\nReply again with only the corrected JSON.", automatic=True))
            self._output_retries += 1
            if self._output_retries > MAX_OUTPUT_RETRIES:
                message = f"{error}\nThe model couldn't correct it. Simplify the type, or change the model."
                raise Stopped("failed", "invalid_output", message) from None
            return False
        return True

    def _all_calls_failed(self) -> bool:
        last = self._run.transcript.history and self._run.transcript.history.message
        return isinstance(last, ToolResults) and all(result.is_error for result in last.results)
