"""Getting an agent's next reply, with what that may take first: a summary, files left out, or a last word."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from actors.budget.admission import Shortfall
from actors.context.actor import UnderPressure
from actors.context.briefing import Briefing
from actors.errors import UsageError
from actors.messages import Prompt
from orchestrator.agent import Agent, Model
from orchestrator.result import Stopped
from orchestrator.running import stops
from orchestrator.running.briefing import brief
from orchestrator.running.compacting import Compactor
from orchestrator.running.leaving_out import LeavingOut
from orchestrator.running.model_call import ModelCall
from orchestrator.running.output import InvalidOutput, OutputType
from orchestrator.running.question import Answered, Question
from orchestrator.running.run import Run
from orchestrator.running.stops import ContextOverflow
from orchestrator.running.wrap_up import WrapUp, last_word
from orchestrator.settings import ModelSettings


class Replies:
    """The source of replies from the agent in charge of a run. `instructions` are what its function gave, if any."""

    def __init__(
        self, run: Run, output: OutputType[Any] | None, settings: ModelSettings | None, *, wrap_up: bool
    ) -> None:
        self.instructions: str | None = None
        self.model_call = ModelCall(run, _models_for(run.agent, output, settings))
        self._run = run
        self._output = output
        self._compactor = Compactor(run, self.model_call)
        self._wrap_up = WrapUp(run, self.model_call) if wrap_up else None

    async def brief(self, prompt: Prompt | None = None, gathered: Briefing | None = None) -> None:
        run = self._run
        window_tokens = self.model_call.target().window_tokens
        briefing = await brief(run.resolved, run.row.allowance_id, run.transcript, prompt, window_tokens, gathered)
        if self.instructions not in (None, (briefing or run.transcript.briefing).instructions):
            briefing = replace(briefing or run.transcript.briefing, instructions=self.instructions or "")
        if briefing:
            run.add(briefing)
        self._preamble = run.resolved.preamble(run.transcript.briefing)

    async def ask(self) -> Answered:
        run, compactor, wrap_up = self._run, self._compactor, self._wrap_up
        overflowed, leaving_out = False, LeavingOut(run) if run.transcript.leaving_out else None
        while True:
            history = leaving_out.history() if leaving_out else run.transcript.history
            assert history is not None
            position = run.journal.length
            run.text = run.transcript.answer
            question = Question(self._preamble, history, compact_above_tokens=compactor.threshold_tokens())
            try:
                if wrap_up and (shortfall := await wrap_up.shortfall(question)):
                    raise await self._last_word(wrap_up, question, shortfall)
                outcome = await self.model_call.ask(question)
            except (Stopped, UsageError) as refusal:
                target, leaving_out = self.model_call.target(), leaving_out or LeavingOut(run)
                if isinstance(refusal, ContextOverflow) and not (
                    overflowed or leaving_out.files_fill_the_window(target)
                ):
                    overflowed = True
                    if await compactor.compact(self._preamble, "overflow"):
                        continue
                if not await leaving_out.choose(target, refusal):
                    raise
                continue
            if isinstance(outcome, UnderPressure):
                await self._relieve_pressure(question)
                continue
            run.journal.absorb(position, outcome.reply)
            run.warnings += leaving_out.warnings() if leaving_out else ()
            run.text = run.transcript.answer
            run.streamed.clear()
            return outcome

    async def _relieve_pressure(self, question: Question) -> None:
        run, wrap_up = self._run, self._wrap_up
        try:
            is_compacted = await self._compactor.compact(self._preamble, "pressure")
        except Stopped as stopped:
            # A summary's request has no earlier usage to bound it, so it can be refused where an answer's is not.
            if wrap_up and (stopped.reason, stopped.stopped_by) == ("max_usd", run.id) and wrap_up.applies_to(question):
                with suppress(ContextOverflow):
                    raise await self._last_word(wrap_up, question) from None
            raise
        # One run may last for hours, so a failed source is also tried here, where the cache is lost anyway.
        if is_compacted and run.transcript.briefing.failures:
            await self.brief()

    async def _last_word(self, wrap_up: WrapUp, question: Question, shortfall: Shortfall | None = None) -> Stopped:
        run, position = self._run, self._run.journal.length
        answered = await wrap_up.ask(question)
        run.journal.absorb(position, last_word(answered.reply))
        run.streamed.clear()
        wrapped_up = self.wrapped_up(shortfall)
        return answered.closed or wrapped_up

    def wrapped_up(self, shortfall: Shortfall | None = None) -> Stopped:
        """End a run that has wrapped up. No money is left for a correction, so an answer of the wrong type is only
        text."""
        run = self._run
        run.text = run.transcript.answer
        with suppress(InvalidOutput):
            run.output = self._output.parse(run.text) if self._output else None
        return stops.wrapped_up(run.id, shortfall, has_answer=bool(run.text.strip()))


def _models_for(
    agent: Agent[Any, Any], output: OutputType[Any] | None, settings: ModelSettings | None
) -> Sequence[Model]:
    models = (replace(agent, settings=agent.settings.changed_by(settings)) if settings else agent).models
    if not (output or agent.web_search):
        return models
    wanted = ModelSettings(web_search=agent.web_search, output_schema=output.schema_text if output else None)
    return [replace(model, settings=model.settings.changed_by(wanted)) for model in models]
