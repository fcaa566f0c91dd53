"""One attempt at a reply, as the budget sees it: how it is sent, and what is stored with its cost."""

import time
from dataclasses import replace

from actors.budget.admission import MustWait, NotAdmitted, Quote
from actors.budget.messages import Count, Ended
from actors.context.assembly import Assembled
from actors.dispatch.actor import Permit
from actors.dispatch.endings import Ending, Lost, Metered
from actors.messages import Reply, Search
from actors.ports import Provider, Request
from orchestrator.events import CapLowered, Event, ReasoningDelta, Searched, TextDelta, Waiting
from orchestrator.record import sessions
from orchestrator.record.items import encode_item
from orchestrator.record.sql import Sql
from orchestrator.running.question import Question
from orchestrator.running.run import Run
from orchestrator.running.sent_request import Sent, sent_request
from orchestrator.running.target import Target


class Attempt:
    """One request of a run, and the provider's `Progress` for it.

    A request may be read on after its caller has gone. It must not then speak into the session's next run.
    """

    __slots__ = (
        "_asked_at",
        "_has_left",
        "_is_over",
        "_permit",
        "_position",
        "_question",
        "_request",
        "_run",
        "_sender",
        "_sent",
        "_speaks",
        "_target",
    )
    _permit: Permit

    def __init__(self, run: Run, question: Question, target: Target, sender: Provider, request: Assembled) -> None:
        self._run = run
        self._question = question
        self._target = target
        self._sender = sender
        self._request = request
        self._speaks = not question.aside  # Until it is over.
        self._position = run.journal.length
        self._asked_at = time.monotonic()
        self._is_over = False
        self._has_left = False
        self._sent: Sent | None = None

    async def spend(self, quote: Quote, count: Count | None) -> Ended | NotAdmitted:
        run, settings = self._run, self._target.model.settings
        run.streamed_tier = (
            "untrusted" if self._target.provider.unbounded or settings.web_search else self._question.tier
        )
        run.activity.in_request = True
        verdict: Ended | NotAdmitted | None = None
        try:
            verdict = await run.budget.spend(
                quote, self._send, keep=self._keep, count=count, on_notice=self._hear if run.is_watched else None
            )
            return verdict
        except BaseException as error:
            self._has_left = not isinstance(error, Exception)
            raise
        finally:
            run.activity.in_request, self._is_over, self._speaks = False, True, False
            if run.hooks and self._sent and not isinstance(verdict, NotAdmitted):
                run.hooks.after_request(run.context, sent_request(quote, settings, self._sent, verdict))

    def sending(self) -> None:
        self._permit.sending()

    def answering(self, provider_request_id: str) -> None:
        self._permit.answering(provider_request_id)
        if self._run.on_answering and self._speaks:
            self._run.on_answering()

    def receiving(self) -> None:
        self._permit.receiving()

    def text(self, delta: str) -> None:
        self._permit.receiving()
        if self._speaks:
            run = self._run
            run.streamed.append(delta)
            if run.is_watched:
                self._tell(TextDelta(run.id, delta))

    @property
    def is_watched(self) -> bool:
        return self._speaks and self._run.is_watched

    def reasoning(self, delta: str) -> None:
        self._permit.receiving()
        if self.is_watched:
            self._tell(ReasoningDelta(self._run.id, delta))

    def searched(self, search: Search) -> None:
        self._permit.receiving()
        if self.is_watched:
            self._tell(Searched(self._run.id, search.query, search.urls))

    async def _send(self, permit: Permit) -> Ending:
        """Send the request. This runs on the dispatch actor's task."""
        self._permit, request = permit, self._request
        if permit.lowered_by and not self._is_over:
            self._tell(CapLowered(self._run.id, permit.lowered_by, permit.max_output_tokens))
        if self._run.hooks:
            self._sent = Sent(permit, now := time.monotonic(), now - self._asked_at)
        encoded = Request(permit.request_id, request.head, request.messages(), permit.max_output_tokens)
        ending = await self._sender.send(encoded, self)
        if not (isinstance(ending, Metered) and ending.usage.is_evidence):
            return ending
        # A sum over the provider's calls to the model says nothing of the request's size, so it is tied to no request.
        may_search = not self._question.aside and self._run.agent.web_search is not None
        is_sum = ending.usage.web_searches or ending.reply.searches or (may_search and ending.reply.tier == "untrusted")
        digest, guess = ("", 0) if is_sum else (request.digest, request.guess)
        reply = replace(ending.reply, usage=ending.usage, request_digest=digest, request_guess=guess)
        return replace(ending, reply=reply)

    def _tell(self, event: Event) -> None:
        """Emit an event. A user's listener is called on the run's task, never here on an actor's."""
        if self._run.listener_is_ours:
            self._run.emit(event)
        else:
            self._permit.notify(event)

    def _hear(self, notice: MustWait | Event) -> None:
        self._run.emit(Waiting(self._run.id, notice.ceiling) if isinstance(notice, MustWait) else notice)

    def _keep(self, sql: Sql, ending: Ending) -> None:
        """Store the reply in the transaction that books its cost. If its caller has gone, it is kept for a later
        run."""
        reply = whole_reply(ending)
        if reply is None or (item := self._question.item_for(reply)) is None:
            return
        run = self._run
        # After a failed commit the reply is stored later. Its calls would then pass for ones that may have run.
        if self._has_left or (self._is_over and reply.calls):
            sessions.set_aside(sql, run.id, self._position, encode_item(item))
        else:
            sessions.append_item(sql, run.id, run.budget.process, self._position, encode_item(item))


def whole_reply(ending: Ending) -> Reply | None:
    if isinstance(ending, Metered):
        return None if ending.failure else ending.reply
    return ending.reply if isinstance(ending, Lost) else None
