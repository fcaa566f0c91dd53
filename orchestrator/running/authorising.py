"""Getting the credentials for a run's next request, before any money is held for it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from actors.dispatch.endings import Ending, Failure, Metered, Rejected
from actors.errors import UsageError
from actors.ports import Progress, Provider, Request
from orchestrator import log
from orchestrator.agent import takes_context
from orchestrator.providers.credentials import checked_key, is_stale
from orchestrator.redaction import MIN_KEY_CHARACTERS
from orchestrator.running.adapters import AuthorisingProvider, Sending
from orchestrator.running.run import Run
from orchestrator.running.specialists import team_of
from orchestrator.running.target import Target
from orchestrator.threads import in_tool_thread

_MAX_REMEMBERED_SECRETS = 16


async def authorised(run: Run, target: Target) -> Provider | Failure:
    """What sends, and counts, the next request. The target's own provider encodes it."""
    if not hasattr(target.provider, "sender"):
        return target.provider
    given = target.model.api_key
    key = await _called(given, run, target) if callable(given) else given
    sender = key if isinstance(key, Failure) else await cast(AuthorisingProvider, target.provider).sender(key)
    if isinstance(sender, Failure):
        return sender
    run.secrets = tuple(dict.fromkeys((*sender.secrets, *run.secrets)))[:_MAX_REMEMBERED_SECRETS]
    return cast(Provider, _Authorised(run, sender, can_change=not isinstance(given, str)))


async def learn_key(run: Run, target: Target) -> None:
    """Fetch the key early for a run that calls tools before its first request, so it is redacted from their results."""
    if callable(target.model.api_key):
        await authorised(run, target)


def quota_of(sender: Provider) -> str:
    """Whose rate limit a request counts against. Empty for the environment's key."""
    return getattr(sender, "own_quota", "")


def given_secrets(run: Run) -> tuple[str, ...]:
    """The secrets of this run and its callers: the part of `own_secrets` that may change during a run."""
    secrets = run.secrets
    while run.caller:
        run = run.caller.run
        secrets += run.secrets
    return secrets


def own_secrets(run: Run | None) -> Iterator[str]:
    """The keys, tokens and secret headers of this run and of those above it. A stand-in such as "EMPTY" is none."""
    while run:
        known = (*run.secrets, *(secret for each in team_of(run.state.agent) for secret in each.secrets))
        yield from (secret for secret in known if len(secret) >= MIN_KEY_CHARACTERS)
        run = run.caller.run if run.caller else None


class _Authorised:
    """A sender whose refused credential, if it `can_change`, gets one more try. It may have expired or been rotated."""

    __slots__ = ("_can_change", "_run", "_sender", "count", "own_quota")

    def __init__(self, run: Run, sender: Sending, *, can_change: bool) -> None:
        self.own_quota = sender.quota
        self.count = sender.count
        self._run = run
        self._sender = sender
        self._can_change = can_change

    async def send(self, request: Request, progress: Progress) -> Ending:
        run, ending = self._run, await self._sender.send(request, progress)
        if isinstance(ending, Metered):
            run.key_was_refused = False
        elif isinstance(ending, Rejected) and is_stale(ending) and self._can_change and not run.key_was_refused:
            run.key_was_refused = True
            return replace(ending, failure=replace(ending.failure, transient=True))
        return ending


async def _called(function: Callable[..., object], run: Run, target: Target) -> str | Failure:
    """Call an `api_key` function, in a thread if it is sync, since it may ask a vault. Its error's text is left out, as
    it could hold a key."""
    lead = f"The api_key function for {target.provider.route.name}"
    try:
        arguments = (run.context,) if takes_context(function) else ()
        is_async = inspect.iscoroutinefunction(function)
        key = function(*arguments) if is_async else await in_tool_thread(function, *arguments)
        key = await key if inspect.isawaitable(key) else key
    except Exception as error:
        message = f"{lead} raised {type(error).__name__}, at {log.place_of(error).partition(' < ')[0]}."
        if isinstance(error, ConnectionError | TimeoutError):
            return Failure("connection_failed", f"{message} It may pass.", transient=True)
        return Failure("authentication", f"{message} Mend that, and run again.")
    if not isinstance(key, str):
        return Failure("authentication", f"{lead} returned {type(key).__name__}. It must return the key, as text.")
    try:
        return checked_key(key, f"What {lead[0].lower()}{lead[1:]} returned")
    except UsageError as error:
        return Failure("authentication", str(error))
