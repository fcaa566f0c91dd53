"""The last word: before a tool loop's own ceiling runs out, the model is asked to answer with what it has.

Whether a request is the last is a forecast, so it may come a turn early. If it comes late, the newest tool results are
shortened, files first, until the request fits the money and the window. The budget admits and holds it like any other.
"""

from dataclasses import replace

from actors.budget.accounts import CeilingState
from actors.budget.admission import MIN_OUTPUT_TOKENS, Shortfall
from actors.context.estimate import clip, guess_text
from actors.context.history import History
from actors.context.transcript import WRAP_UP, LastWord
from actors.messages import Part, Reply, ToolResults, files_in, label_of
from actors.metering.projection import Terms
from orchestrator.running import stops
from orchestrator.running.leaving_out import has_unaffordable_document
from orchestrator.running.model_call import ModelCall
from orchestrator.running.question import Answered, Question
from orchestrator.running.run import Run
from orchestrator.running.target import input_room

_ANSWER_TOKENS = 1_024
_LEAST_RESULT_TOKENS = 48
# What a later request's bound gains at the least: the words that ask for the answer, and some of each call's result.
_ASKING_BYTES = 400
_RESULT_BYTES = 400


class WrapUp:
    """One run's watch on its own ceiling."""

    def __init__(self, run: Run, model_call: ModelCall) -> None:
        self._run = run
        self._model_call = model_call
        self._has_ceiling = True
        self._answer_tokens = MIN_OUTPUT_TOKENS

    def applies_to(self, question: Question) -> bool:
        return self._has_ceiling and isinstance(question.history.message, ToolResults)

    async def shortfall(self, question: Question) -> Shortfall | None:
        """The estimated shortfall, or None while enough is left for this request and then one for a final answer."""
        run, target = self._run, self._model_call.target()
        terms, last = target.terms, run.transcript.last_metered
        if not (self.applies_to(question) and terms and last and last.usage and (ceiling := await self._ceiling())):
            return None
        needed, left, usage = 0, max(0, ceiling.room_microusd), last.usage
        # Room to think as well as to answer, but no more than a quarter of the ceiling.
        wanted = min(target.max_output_tokens, max(_ANSWER_TOKENS, 2 * usage.output_tokens))
        affordable = terms.affordable_output_tokens(0, wanted, ceiling.max_microusd // 4)
        self._answer_tokens = max(affordable, min(wanted, MIN_OUTPUT_TOKENS))
        added_tokens = usage.output_tokens + _added_bytes(last)
        # A cap lowered to the thinking budget lowers that too, and Anthropic then reads nothing from its cache.
        steady_cap_tokens = min(target.max_output_tokens, (target.model.settings.thinking_tokens or 0) + 1)

        search = target.model.settings.web_search
        held_at = terms.for_searches(search.max_uses) if search else terms

        def leaves_an_answer(bound_tokens: int, likely_tokens: int) -> bool:
            nonlocal needed
            likely = terms.worst_case_microusd(likely_tokens, usage.output_tokens)
            keeps_cache = terms.worst_case_microusd(bound_tokens, steady_cap_tokens) <= left
            if keeps_cache and (last_microusd := self._model_call.last_microusd) is not None:
                added = likely - terms.worst_case_microusd(usage.all_input_tokens, usage.output_tokens)
                likely = min(likely, last_microusd + max(0, added))
            needed = max(self._cost(held_at, bound_tokens), likely + self._cost(terms, likely_tokens + added_tokens))
            return needed <= left

        if await self._model_call.holds_for(question, leaves_an_answer):
            return None
        shortfall = Shortfall(run.id, needed, needed, left)
        if await has_unaffordable_document(run, target, question.history.message):
            raise stops.out_of_money(run.id, run.id, shortfall)  # The loop leaves it out, and the work goes on.
        return shortfall

    async def ask(self, question: Question) -> Answered:
        """Ask for a final answer, dropping any calls in it. The transcript keeps results whole, however they were
        sent."""
        self._model_call.stop_searching()
        target, history = self._model_call.target(), question.history
        assert isinstance(history.message, ToolResults)
        results, ceiling = history.message.results, await self._ceiling()

        def fits(bound_tokens: int, likely_tokens: int) -> bool:
            return not (target.terms and ceiling) or (
                self._cost(target.terms, bound_tokens) <= max(0, ceiling.room_microusd)
                and likely_tokens <= input_room(target.window_tokens, self._answer_tokens, target.terms)
            )

        asked = replace(question, history=History(history, WRAP_UP), as_item=last_word, compact_above_tokens=None)
        if files_in(history.message) and not await self._model_call.holds_for(asked, fits):
            results = tuple(result.with_parts(map(_as_text, result.parts)) for result in results)
            asked = replace(asked, history=History(History(history.before, ToolResults(results)), WRAP_UP))
        tokens = max(guess_text(result.text) for result in results)
        while tokens > _LEAST_RESULT_TOKENS and not await self._model_call.holds_for(asked, fits):
            tokens = max(_LEAST_RESULT_TOKENS, tokens // 2)
            shorter = tuple(replace(result, text=clip(result.text, tokens)) for result in results)
            asked = replace(asked, history=History(History(history.before, ToolResults(shorter)), WRAP_UP))
        answered = await self._model_call.ask(asked)
        assert isinstance(answered, Answered)
        return answered

    async def _ceiling(self) -> CeilingState | None:
        """The session's own, unless it has none or a closed ceiling admits nothing anyway."""
        ceilings = (await self._run.budget.report()).statement.ceilings
        self._has_ceiling = bool(ceilings) and ceilings[0].account == self._run.id
        return ceilings[0] if self._has_ceiling and not any(ceiling.closed for ceiling in ceilings) else None

    def _cost(self, terms: Terms, input_tokens: int) -> int:
        """The worst case of a request with room for an answer."""
        return terms.worst_case_microusd(input_tokens, self._answer_tokens)


def last_word(reply: Reply) -> LastWord:
    return LastWord(reply.text, reply.tier)


def _as_text(part: Part) -> str:
    return part if isinstance(part, str) else f"[Left out for lack of budget: {label_of(part)}.]"


def _added_bytes(reply: Reply) -> int:
    """What another reply like this one would add to a bound, with its results at their shortest."""
    texts = (reply.native or reply.text, *(call.arguments for call in reply.calls))
    return _ASKING_BYTES + sum(len(text.encode()) for text in texts) + _RESULT_BYTES * len(reply.calls)
