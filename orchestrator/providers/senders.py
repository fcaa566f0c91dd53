"""Providers whose credentials come anew for each request: from the application, or from a cloud's library."""

from typing import TYPE_CHECKING

from actors.dispatch.endings import Ending, Failure, NeverSent
from actors.ports import Progress, Request
from orchestrator.providers.credentials import Credential, is_stale
from orchestrator.providers.provider import HttpProvider
from orchestrator.providers.upstream import Upstream
from orchestrator.settings import ModelSettings

if TYPE_CHECKING:
    from orchestrator.providers.tokens import Tokens

# "cancelled" is what a run asks again after, at once and without counting an attempt.
_EXPIRED = NeverSent(Failure("cancelled", "The token expired while the request waited."))


class KeylessProvider(HttpProvider):
    """A provider that only encodes. `sender` gives what sends a request. `tokens` are those of a cloud's library."""

    def __init__(self, upstream: Upstream, settings: ModelSettings, tokens: "Tokens | None" = None) -> None:
        super().__init__(upstream, settings)
        self._tokens = tokens

    async def sender(self, key: str | None) -> "Sender | Failure":
        """Make a sender with the application's key or, if there is none, with a token, for which this may wait."""
        if key is not None:
            return Sender(self, self._upstream, Credential(key, is_own=True), None)
        assert self._tokens
        fresh = await self._tokens.fresh()
        return fresh if isinstance(fresh, Failure) else Sender(self, self._upstream, fresh, self._tokens)


class Sender:
    """One request's credential, and the provider that it is for.

    `quota` tells apart the keys of an application, each of which has a rate limit of its own.
    """

    __slots__ = ("_credential", "_provider", "_tokens", "_upstream", "quota")

    def __init__(
        self, provider: HttpProvider, upstream: Upstream, credential: Credential, tokens: "Tokens | None"
    ) -> None:
        self.quota = upstream.quota("" if tokens else credential.key)
        self._provider = provider
        self._upstream = upstream
        self._credential = credential
        self._tokens = tokens

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self._credential.key, *self._credential.other_secrets)

    async def count(self, request: Request) -> int | None:
        credential = self._current()
        return await self._provider.count(request, self._upstream.using(credential)) if credential else None

    async def send(self, request: Request, progress: Progress) -> Ending:
        """Send with the current credential. No token is fetched here, since money is already held."""
        if (credential := self._current()) is None:
            return _EXPIRED
        ending = await self._provider.send(request, progress, self._upstream.using(credential))
        if self._tokens and is_stale(ending):
            self._tokens.drop(credential)
        return ending

    def _current(self) -> Credential | None:
        """A request that has waited for room takes the newest token."""
        return self._tokens.current() if self._tokens else self._credential
