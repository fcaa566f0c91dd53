"""Getting one reply: each attempt is assembled and admitted anew, with retries and then fallback models."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

import anyio

from actors.budget.admission import (
    CardExpired,
    NotAdmitted,
    Refused,
    RouteRests,
    Shortfall,
    Unbounded,
)
from actors.budget.messages import Count, Ended
from actors.context.actor import Assemble, Ready, UnderPressure
from actors.context.assembly import Preamble, counted_bound_tokens
from actors.context.history import extend, messages_of
from actors.dispatch.endings import Failure, Lost, Metered
from actors.messages import Message, Reply
from actors.money import to_usd
from actors.ports import Provider
from orchestrator.agent import Model
from orchestrator.events import Replied, RequestLost, Retrying
from orchestrator.result import Stopped
from orchestrator.running import stops
from orchestrator.running.attempt import Attempt, whole_reply
from orchestrator.running.authorising import authorised, quota_of
from orchestrator.running.native_output import cannot_risk_a_schema, has_long_cache, without_schema
from orchestrator.running.question import Answered, Question
from orchestrator.running.quoting import input_bound_tokens, may_count, quote_for, why_unbounded, why_whole_window
from orchestrator.running.request_hooks import Draft, RequestChanges
from orchestrator.running.retries import Retries
from orchestrator.running.run import Run
from orchestrator.running.target import Target, find_target
from orchestrator.running.token_count import TokenCount

_MAX_CORRECTIONS = 8
_DESCRIPTOR_WAIT_SECONDS = 0.2


class ModelCall:
    """The way in which a run gets replies from its models.

    Once it has fallen back to a model, it stays there for the rest of the run. `last_microusd` is what its last reply
    in the conversation cost.
    """

    def __init__(self, run: Run, models: Sequence[Model]) -> None:
        self.tokens = 0
        self.last_microusd: int | None = None
        self._run = run
        self._count: TokenCount | None = None
        self._models = models
        self._target: Target | None = None
        self._drops_schema = False  # Only the prompt asks for the output's type.
        self._changes = RequestChanges(run, run.hooks) if run.hooks and run.hooks.has("before_request") else None

    def target(self) -> Target:
        """The model's target as of the last attempt, which is recent enough for its sizes."""
        self._target = self._target or self._find_target(self._model())
        return self._target

    def stop_searching(self) -> None:
        """Stop offering web search, so that later requests hold no money for it."""
        self._models = [replace(each, settings=replace(each.settings, web_search=None)) for each in self._models]
        self._target = None

    def _model(self, *, aside: bool = False) -> Model:
        model = self._models[0]
        # A summary that met the conversation's stop sequence would pass for a whole one. It needs no search or schema.
        if aside and self._run.agent.compaction.model is None:
            model = replace(model, settings=replace(model.settings, stop=(), web_search=None, output_schema=None))
        if model.settings.tool_choice == "required" and not self._run.transcript.is_unanswered:
            return replace(model, settings=replace(model.settings, tool_choice=None))  # Or it could never answer.
        return model

    def _find_target(self, model: Model) -> Target:
        adapters, agent = self._run.engine.adapters, self._run.agent
        target = find_target(adapters, agent, model)
        if model.settings.output_schema and (self._drops_schema or cannot_risk_a_schema(target)):
            return find_target(adapters, agent, without_schema(model))
        return target

    async def _prepared(self, question: Question) -> tuple[Question, Target]:
        model = self._model(aside=question.aside)
        if self._changes:
            question, model = await self._changes.applied_to_question(question, model)
        target = self._find_target(model)
        last = self._run.transcript.last_metered
        if last and has_long_cache(target, last) and not await self._reads_cache_of(last, question, target):
            plain = self._find_target(without_schema(target.model))
            if await self._reads_cache_of(last, question, plain):
                self._drops_schema, target = True, plain
        if not question.aside:
            self._target = target
        return question, target

    async def _reads_cache_of(self, last: Reply, question: Question, target: Target) -> bool:
        ready = await self._assemble(question, target)
        return isinstance(ready, Ready) and ready.request.has_head_of(last)

    async def to_summarise(self, preamble: Preamble, messages: list[Message]) -> list[Message]:
        """The messages as hooks leave them. In a summary's request they are one text, where a hook might miss them."""
        if self._changes is None or (history := extend(None, messages)) is None:
            return messages
        draft = await self._changes.applied_to(Draft(preamble, history, self._model(aside=True)), aside=True)
        self._run.take_tier(draft.tier)
        return messages_of(draft.history)

    async def ask(self, question: Question) -> Answered | UnderPressure:
        run, corrections = self._run, 0
        retries: Retries | None = None
        while True:
            asked, target = await self._prepared(question)
            if isinstance(ready := await self._assemble(asked, target), UnderPressure):
                return ready
            if isinstance(sender := await authorised(run, target), Failure):
                failure, was_lost = sender, False
            else:
                patience_seconds = retries.seconds_left if retries else run.agent.retry.max_seconds
                quote = quote_for(
                    ready, target, quota_of(sender), patience_seconds, may_go_on=bool(asked.preamble.tools)
                )
                count = self._counter(ready, sender, target, quote.input_bound_tokens)
                verdict = await Attempt(run, asked, target, sender, ready.request).spend(quote, count)
                if isinstance(outcome := self._outcome(verdict, asked, target, ready), Answered):
                    return outcome
                failure, was_lost = outcome
            if failure.kind in ("cancelled", "no_file_descriptors") and not was_lost:
                # Nothing left this machine. Asking again gives the real verdict, or a descriptor that has come free.
                await self._wait(_DESCRIPTOR_WAIT_SECONDS if failure.kind == "no_file_descriptors" else 0)
                continue
            if run.engine.draining.is_set():
                raise stops.cancelled(run.id, "shutting_down")
            is_the_accounts = failure.kind == "no_credit" or failure.is_over_account_limit
            if failure.kind == "context_overflow" and not (is_the_accounts and len(self._models) > 1):
                raise stops.ContextOverflow("failed", failure.kind, failure.message)
            drops_schema = failure.may_be_the_schemas and not self._drops_schema
            if drops_schema or (failure.is_corrected and not was_lost and corrections < _MAX_CORRECTIONS):
                corrections += 1  # The form of the request was our own choice, so it uses up no attempt.
                self._drops_schema |= drops_schema
                self._announce(failure, retries, 0)
                continue
            retries = retries or Retries(run.agent.retry)
            if (delay := retries.delay_after(failure, was_lost=was_lost)) is None:
                if not (failure.transient or is_the_accounts) or len(self._models) == 1:
                    raise stops.failed(run.id, failure, was_free=not was_lost)
                self._models, self._target, self._drops_schema = self._models[1:], None, False
                retries, delay = None, 0
            self._announce(failure, retries, delay)
            await self._wait(delay)

    def _announce(self, failure: Failure, retries: Retries | None, delay_seconds: float) -> None:
        run, attempt = self._run, retries.attempts + 1 if retries else 1
        run.streamed.clear()
        run.emit(Retrying(run.id, self._models[0].name, attempt, failure.kind, round(delay_seconds, 3)))

    async def holds_for(self, question: Question, test: Callable[[int, int], bool]) -> bool:
        """Whether `test` passes for a bound on the request's input tokens and their likely number.

        The provider is asked for its count only if the test fails without it. A request with no bound passes.
        """
        question, target = await self._prepared(replace(question, compact_above_tokens=None))
        ready = await self._assemble(question, target)
        assert isinstance(ready, Ready)
        if (bound := input_bound_tokens(ready, target)) is None or test(bound, bound):
            return True
        sender = await authorised(self._run, target) if may_count(ready, target, bound) else None
        if (
            sender
            and not isinstance(sender, Failure)
            and (count := await self._count_of(ready, target).tokens(ready.request, sender, target))
        ):
            return test(min(bound, counted_bound_tokens(count)), min(bound, count))
        return test(bound, min(bound, ready.estimate.tokens * 11 // 10))

    def _assemble(self, question: Question, target: Target) -> Awaitable[Ready | UnderPressure]:
        run, terms = self._run, target.terms
        return run.engine.context.ask(
            Assemble(
                target.provider,
                question.preamble,
                question.history,
                run.journal.shared,
                None if question.aside else run.transcript.last_metered,
                # A cache write that the card can't price would close the ceiling.
                target.model.settings.cache and not question.aside and (terms is None or terms.prices_cache),
                question.compact_above_tokens,
            )
        )

    def _count_of(self, ready: Ready, target: Target) -> TokenCount:
        if not (self._count and self._count.is_of(ready.request, target)):
            self._count = TokenCount(ready.request, target)
        return self._count

    def _counter(self, ready: Ready, sender: Provider, target: Target, bound_tokens: int | None) -> Count | None:
        if not (bound_tokens and may_count(ready, target, bound_tokens)):
            return None
        return partial(self._count_of(ready, target).bound_tokens, ready.request, sender, target)

    async def _wait(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._run.engine.draining.wait()

    def _outcome(
        self, verdict: Ended | NotAdmitted, question: Question, target: Target, ready: Ready
    ) -> Answered | tuple[Failure, bool]:
        """Turn a verdict into an answer, or into a failure and whether the request may have been billed."""
        run, terms = self._run, target.terms
        if not isinstance(verdict, Ended):
            return self._refused(verdict, target, ready), False

        ending = verdict.ending
        closed = stops.refused(run.id, verdict.closed) if verdict.closed else None
        if isinstance(ending, Metered):
            self.last_microusd = None if question.aside else verdict.microusd
            self.tokens += ending.usage.total_tokens
            if run.is_watched:
                cost = None if verdict.microusd is None else to_usd(verdict.microusd)
                run.emit(Replied(run.id, target.provider.route.name, ending.usage, cost))
        if loss := verdict.loss:
            bound = None if loss.hold.bound_microusd is None else to_usd(loss.hold.bound_microusd)
            run.emit(RequestLost(run.id, loss.hold.request, loss.hold.model, loss.why, bound))
        if reply := whole_reply(ending):
            return Answered(question.marked(reply), verdict.shortfall, closed)
        if closed:
            raise closed
        assert ending.failure is not None
        return ending.failure, isinstance(ending, Lost) or (terms is not None and verdict.microusd != 0)

    def _refused(self, refusal: NotAdmitted, target: Target, ready: Ready) -> Failure:
        """A refusal that may pass is a failure like any other. The rest end the run."""
        name = target.provider.route.name
        match refusal:
            case RouteRests(reason, seconds):
                return Failure(reason, refusal.message(name), transient=True, retry_after_seconds=seconds)
            case CardExpired():
                return Failure("cancelled", "The card expired while the request waited.")
            case Unbounded():
                raise Stopped("cost_unknown", refusal.reason, why_unbounded(target), refusal.ceiling)
            case Refused(shortfall=Shortfall() as shortfall) if ready.request.has_new_documents:
                count = self._count_of(ready, target).outcome
                if isinstance(count, Failure):
                    self._count = None
                    return replace(count, message=f"{count.message} {why_whole_window(target)}.")
                shortfall = shortfall if count else replace(shortfall, advice=why_whole_window(target))
                raise stops.refused(self._run.id, replace(refusal, shortfall=shortfall))
            case Refused():
                raise stops.refused(self._run.id, refusal)
