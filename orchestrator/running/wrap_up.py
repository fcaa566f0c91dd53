"""The last word: before a tool loop's own ceiling runs out, the model is asked to answer with what it has.

Whether a request is the last is a forecast, so it may come a turn early. If it comes late, the newest tool results are
shortened until the request fits. Neither changes how a request is held: the budget admits it like any other.
"""

from dataclasses import replace

from actors.budget.admission import MIN_OUTPUT_TOKENS, Shortfall
from actors.context.estimate import clip, guess_text
from actors.context.history import History
from actors.context.transcript import WRAP_UP, LastWord
from actors.messages import Reply, ToolResults
from actors.metering.projection import Terms
from orchestrator.running.model_call import Answered, ModelCall, Question
from orchestrator.running.run import Run

_ANSWER_TOKENS = 1_024
# What a later request adds at the least: the words that ask for the answer, and some of each result.
_ADDED_TOKENS = 700
_LEAST_RESULT_TOKENS = 48


class WrapUp:
    """One run's watch on its own ceiling."""

    def __init__(self, run: Run, model_call: ModelCall) -> None:
        self._run = run
        self._model_call = model_call
        self._has_ceiling = True
        self._answer_tokens = MIN_OUTPUT_TOKENS

    async def shortfall(self, question: Question) -> Shortfall | None:
        """None while there is enough left to ask this, and then to ask for an answer. What is needed is an estimate."""
        run, target = self._run, self._model_call.target()
        terms, last = target.terms, run.transcript.last_metered
        if not (
            self._has_ceiling and terms and last and last.usage and isinstance(question.history.message, ToolResults)
        ):
            return None
        ceilings = (await run.budget.report()).statement.ceilings
        if not (ceilings and ceilings[0].account == run.id):
            self._has_ceiling = False
            return None
        needed, left = 0, max(0, ceilings[0].max_microusd - ceilings[0].charged_microusd)
        usage = last.usage
        # Room to think as well as to answer, but no more than a quarter of the ceiling.
        wanted = min(target.max_output_tokens, max(_ANSWER_TOKENS, 2 * usage.output_tokens))
        affordable = terms.affordable_output_tokens(0, wanted, ceilings[0].max_microusd // 4)
        self._answer_tokens = max(affordable, min(wanted, MIN_OUTPUT_TOKENS))

        def leaves_an_answer(bound_tokens: int, likely_tokens: int) -> bool:
            nonlocal needed
            likely = terms.worst_case_microusd(likely_tokens, usage.output_tokens)
            if (last_microusd := self._model_call.last_microusd) is not None:  # What was cached will be again.
                added = likely - terms.worst_case_microusd(usage.all_input_tokens, usage.output_tokens)
                likely = min(likely, last_microusd + max(0, added))
            later_tokens = likely_tokens + usage.output_tokens + _ADDED_TOKENS
            needed = max(self._cost(terms, bound_tokens), likely + self._cost(terms, later_tokens))
            return needed <= left

        if any(ceiling.closed for ceiling in ceilings) or await self._model_call.holds_for(question, leaves_an_answer):
            return None
        return Shortfall(run.id, needed, needed, left)

    async def ask(self, question: Question, left_microusd: int) -> Answered:
        """The reply's calls are dropped. The transcript keeps the results whole, however they were sent."""
        terms, history = self._model_call.target().terms, question.history
        results = history.message
        assert terms and isinstance(results, ToolResults)
        asked = replace(question, history=History(history, WRAP_UP), as_item=last_word, compact_above_tokens=None)
        tokens = max(guess_text(result.text) for result in results.results)
        while tokens > _LEAST_RESULT_TOKENS and not await self._model_call.holds_for(
            asked, lambda bound_tokens, _: self._cost(terms, bound_tokens) <= left_microusd
        ):
            tokens = max(_LEAST_RESULT_TOKENS, tokens // 2)
            shorter = tuple(replace(result, text=clip(result.text, tokens)) for result in results.results)
            asked = replace(asked, history=History(History(history.before, ToolResults(shorter)), WRAP_UP))
        answered = await self._model_call.ask(asked)
        assert isinstance(answered, Answered)
        return answered

    def _cost(self, terms: Terms, input_tokens: int) -> int:
        """The worst case of a request with room for an answer."""
        return terms.worst_case_microusd(input_tokens, self._answer_tokens)


def last_word(reply: Reply) -> LastWord:
    return LastWord(reply.text, reply.tier)
