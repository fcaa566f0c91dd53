"""Compaction as a run does it: a metered request for a summary, which then stands in for the older messages."""

from functools import partial

from actors.context.assembly import Preamble
from actors.context.compaction import SUMMARISER, Cut, find_cut, pages, stand_in, summary_prompt
from actors.context.estimate import calibrate, guess_text
from actors.context.history import History
from actors.context.transcript import Compacted
from actors.messages import Reply
from orchestrator import events
from orchestrator.asking import Answered, Asker, ContextOverflow, Question
from orchestrator.result import Stopped
from orchestrator.run import Run

_SUMMARISER = Preamble(SUMMARISER)


async def compact_now(run: Run) -> None:
    asker = Asker(run, run.agent.models)
    if find_cut(run.transcript, asker.target().window_tokens) is None:
        run.text = "There is nothing to compact yet."
    elif await Compactor(run, asker).compact(run.kit.preamble(run.transcript.briefing)):
        run.text = run.transcript.compacted.text if run.transcript.compacted else ""
    else:
        message = "The summary came back empty, cut short or too long, so the history stays as it was."
        raise Stopped("failed", "compaction_failed", message)


class Compactor:
    def __init__(self, run: Run, asker: Asker) -> None:
        self._run = run
        self._asker = asker
        self._not_below_tokens = 0

    def threshold_tokens(self) -> int | None:
        pressure = self._run.agent.compaction.pressure
        if pressure is None:
            return None
        target = self._asker.target()
        room = target.window_tokens - min(target.max_output_tokens, target.window_tokens // 4)
        return max(int(room * pressure), self._not_below_tokens)

    async def compact(self, preamble: Preamble, *, overflowed: bool = False) -> bool:
        """False if there was nothing to summarise, or no whole summary came: the old history then stays in use."""
        run = self._run
        before = self._estimate(preamble)
        window_tokens = self._asker.target().window_tokens
        if overflowed:
            window_tokens = min(window_tokens, before)  # The real window is smaller than was thought.
        cut = find_cut(run.transcript, window_tokens)
        done = cut is not None and await self._summarise(cut, window_tokens, overflowed)
        after = self._estimate(preamble)
        # Whatever happened, the history must grow before pressure tries again, or compaction could loop.
        self._not_below_tokens = after + window_tokens // 16
        if done:
            run.emit(events.Compacted(run.id, before, after))
        return done

    async def _summarise(self, cut: Cut, window_tokens: int, overflowed: bool) -> bool:
        run, model = self._run, self._run.agent.compaction.model
        asker = self._asker if model is None else Asker(run, [run.agent.related(model)])
        its_window = asker.target().window_tokens if model or not overflowed else window_tokens
        max_words = max(40, min(800, min(window_tokens, its_window) // 24))
        # Guesses are scaled by the provider's last count, so that a page really fits.
        scale = max(1_000, calibrate(1_000_000, run.transcript.last_metered).tokens // 1_000)
        remaining = pages(cut.old, max(64, its_window * 600 // scale))
        summary, position = "", run.journal.length
        while remaining:
            history = History(None, summary_prompt(remaining.pop(0), summary, max_words))
            as_item = (lambda reply: None) if remaining else partial(self._stand_in, cut, window_tokens)
            try:
                answered = await asker.ask(Question(_SUMMARISER, history, as_item, aside=True))
            except ContextOverflow:
                return False
            assert isinstance(answered, Answered)
            if item := as_item(answered.reply):
                run.journal.absorb(position, item)
            if answered.closed:
                raise answered.closed
            if not (summary := _whole_text(answered.reply)):
                return False
        return run.journal.length > position

    def _stand_in(self, cut: Cut, window_tokens: int, reply: Reply) -> Compacted | None:
        summary = _whole_text(reply)
        if not summary or guess_text(summary) > window_tokens // 3 + 100:
            return None
        return stand_in(self._run.transcript, cut, summary, window_tokens)

    def _estimate(self, preamble: Preamble) -> int:
        transcript = self._run.transcript
        guess = preamble.guess + (transcript.history.guess if transcript.history else 0)
        return calibrate(guess, transcript.last_metered).tokens


def _whole_text(reply: Reply) -> str:
    return reply.text.strip() if reply.stop == "end" and not reply.calls else ""
