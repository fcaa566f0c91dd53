"""Compaction as a run does it: a metered request for a summary, which then stands in for the older messages."""

from dataclasses import replace
from functools import partial
from typing import Literal

from actors.context.assembly import Preamble
from actors.context.briefing import Briefing
from actors.context.compaction import SUMMARISER, Cut, find_cut, pages, stand_in, summary_prompt
from actors.context.estimate import calibrate, guess_text, scale_percent
from actors.context.history import History
from actors.context.transcript import Summary
from actors.messages import Reply, lowest
from orchestrator.events import Compacted
from orchestrator.record import sessions
from orchestrator.result import Stopped
from orchestrator.running import stops
from orchestrator.running.model_call import ModelCall
from orchestrator.running.question import Answered, Question
from orchestrator.running.run import Run
from orchestrator.running.target import input_room, pressure_tokens

NOTHING_TO_COMPACT = "There is nothing to compact yet."
MAX_SUMMARY_WORDS = 800
_SUMMARISER = Preamble(SUMMARISER)
_MAX_PAGE_HALVINGS = 2

Cause = Literal["pressure", "overflow", "demand"]


async def compact_now(run: Run) -> None:
    compactor = Compactor(run, ModelCall(run, run.agent.models))
    preamble = run.resolved.preamble(run.transcript.briefing)
    if compactor.find_cut(preamble, "demand") is None:
        run.text = NOTHING_TO_COMPACT
    elif await compactor.compact(preamble, "demand"):
        run.text = run.transcript.compacted.text if run.transcript.compacted else ""
    else:
        message = (
            "The summary came back empty, cut short or too long, so the history stays as it was. "
            "Try again, with a higher max_output_tokens or another compaction model."
        )
        raise Stopped("failed", "compaction_failed", message)


async def compact_for_forks(run: Run, gathered: Briefing | None) -> None:
    """Summarise a history once, in a fork from which a fan-out's children are then forked."""
    if run.journal.summarised:
        return
    run.budget.write(partial(sessions.set_title, session_id=run.id, title="(a summary for its siblings)"))
    if gathered and gathered != run.transcript.briefing:
        run.add(gathered)
    await Compactor(run, ModelCall(run, run.agent.models)).compact(
        run.resolved.preamble(run.transcript.briefing), "pressure"
    )


class Compactor:
    """The compaction of one run's history: when to do it, and doing it."""

    def __init__(self, run: Run, model_call: ModelCall) -> None:
        self._run = run
        self._model_call = model_call
        self._not_below_tokens = 0

    def threshold_tokens(self) -> int | None:
        pressure = self._run.agent.compaction.pressure
        return None if pressure is None else max(self._pressure_tokens(), self._not_below_tokens)

    def find_cut(self, preamble: Preamble, cause: Cause) -> Cut | None:
        transcript, room = self._run.transcript, self._room_tokens()
        if cause == "overflow":
            room = min(room, self._estimate(preamble))  # The real window is smaller than was thought.
        room = room * 100 // max(100, scale_percent(transcript.last_metered))
        cut = find_cut(transcript, max(room - preamble.guess, room // 2 if cause == "overflow" else room // 8))
        # When the weight is in the preamble or the newest prompt, a summary would cost money and free nothing.
        return None if cut and cause == "pressure" and cut.old_tokens < self._pressure_tokens() // 8 else cut

    async def compact(self, preamble: Preamble, cause: Cause) -> bool:
        """Summarise the older history. Returns False, and keeps the old history, if there was nothing to summarise or
        no whole summary came."""
        before = self._estimate(preamble)
        cut = self.find_cut(preamble, cause)
        done = cut is not None and await self._summarise(cut, cause, before)
        after = self._estimate(preamble)
        # Whatever happened, the history must grow before pressure tries again, or compaction could loop.
        self._not_below_tokens = after + self._pressure_tokens() // 10
        if done:
            self._run.emit(Compacted(self._run.id, before, after))
        return done

    async def _summarise(self, cut: Cut, cause: Cause, estimate_tokens: int) -> bool:
        run, model = self._run, self._run.agent.compaction.model
        model_call = self._summariser()
        target = model_call.target()
        window = target.window_tokens
        if cause == "overflow" and model is None:
            window = min(window, max(estimate_tokens, 4_000))
        # A third of the cap in words leaves room for names, numbers and a model that runs over.
        max_words = max(20, min(MAX_SUMMARY_WORDS, cut.room_tokens // 16, window // 24, target.max_output_tokens // 3))
        page_room = input_room(window, target.max_output_tokens, target.terms) * 85 // 100 - 2 * max_words
        page_tokens = page_room * 100 // max(100, scale_percent(run.transcript.last_metered))
        old = await model_call.to_summarise(_SUMMARISER, cut.old)
        for halvings in range(_MAX_PAGE_HALVINGS + 1):
            try:
                return await self._read(model_call, pages(old, max(64, page_tokens >> halvings)), max_words, cut, cause)
            except stops.ContextOverflow:
                continue
        return False

    def _summariser(self) -> ModelCall:
        run, agent = self._run, self._run.agent
        if agent.compaction.model is not None:
            return ModelCall(run, [agent.related(agent.compaction.model)])
        return self._model_call

    async def _read(self, model_call: ModelCall, unread: list[str], max_words: int, cut: Cut, cause: Cause) -> bool:
        """Summarise the pages in order, each together with the summary of those before it."""
        run = self._run
        summary, position = "", run.journal.length
        while unread:
            history = History(None, summary_prompt(unread.pop(0), summary, max_words))
            as_item = (lambda reply: None) if unread else partial(self._stand_in, cut, cause)
            answered = await model_call.ask(Question(_SUMMARISER, history, as_item, aside=True))
            assert isinstance(answered, Answered)
            if item := as_item(answered.reply):
                run.journal.absorb(position, item)
            if answered.closed:
                raise answered.closed
            if answered.shortfall and answered.reply.stop == "length":
                raise stops.out_of_money(run.id, answered.shortfall.ceiling, answered.shortfall)
            if not (summary := _whole_text(answered.reply)):
                return False
        return run.journal.length > position

    def _stand_in(self, cut: Cut, cause: Cause, reply: Reply) -> Summary | None:
        summary = _whole_text(reply)
        if not summary or guess_text(summary) > cut.room_tokens // 2 + 100:
            return None
        # Files may be what the provider refused.
        item = stand_in(self._run.transcript, cut, summary, with_files=cause != "overflow")
        return replace(item, tier=lowest(item.tier, reply.tier))

    def _room_tokens(self) -> int:
        target = self._model_call.target()
        return input_room(target.window_tokens, target.max_output_tokens, target.terms)

    def _pressure_tokens(self) -> int:
        return pressure_tokens(self._run.agent, self._model_call.target())

    def _estimate(self, preamble: Preamble) -> int:
        transcript = self._run.transcript
        guess = preamble.guess + (transcript.history.guess if transcript.history else 0)
        return calibrate(guess, transcript.last_metered).tokens


def _whole_text(reply: Reply) -> str:
    return reply.text.strip() if reply.stop == "end" and not reply.calls else ""
