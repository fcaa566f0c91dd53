"""A provider's own count of a request's input."""

from typing import cast

from actors.context.assembly import Assembled, counted_bound_tokens
from actors.dispatch.endings import Failure
from actors.ports import CountingProvider, Provider, Request
from orchestrator.providers.counting import CountFailed
from orchestrator.running.target import Target


class TokenCount:
    """The count of one request, which is asked for once however often the request is tried.

    `outcome` is None until then, and if the provider has no count to give.
    """

    __slots__ = ("_digest", "_is_asked", "_provider", "outcome")

    def __init__(self, request: Assembled, target: Target) -> None:
        self._provider = target.provider
        self._digest = request.digest
        self._is_asked = False
        self.outcome: int | Failure | None = None

    def is_of(self, request: Assembled, target: Target) -> bool:
        return (self._provider, self._digest) == (target.provider, request.digest)

    async def tokens(self, request: Assembled, sender: Provider, target: Target) -> int | None:
        if not self._is_asked:
            asked = Request("", request.head, request.messages(), target.max_output_tokens)
            if request.has_new_documents:  # The budget may stop waiting for it.
                self._is_asked, self.outcome = True, CountFailed(0).failure
            try:
                self.outcome = await cast(CountingProvider, sender).count(asked)
            except CountFailed as error:
                self.outcome = error.failure
            self._is_asked = True
        return None if isinstance(self.outcome, Failure) else self.outcome

    async def bound_tokens(self, request: Assembled, sender: Provider, target: Target) -> int | None:
        count = await self.tokens(request, sender, target)
        return count and counted_bound_tokens(count)
