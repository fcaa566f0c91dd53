"""Credentials from a cloud's library, fetched off the event loop and once for all who need them."""

import re
import threading
from dataclasses import dataclass
from importlib.util import find_spec

import anyio
import anyio.to_thread

from actors.dispatch.endings import Failure
from actors.errors import UsageError
from actors.ports import Route
from orchestrator.clock import Clock
from orchestrator.providers.clouds.cloud import CLOUD_SECRET_VARIABLES, Fetch, Login
from orchestrator.providers.credentials import Credential, checked_key
from orchestrator.providers.failures import scrub
from orchestrator.redaction import Secrets, environment_secrets, silencing

MAX_FETCH_SECONDS = 60.0
RENEW_BEFORE_SECONDS = 300.0
LAST_USE_BEFORE_SECONDS = 30.0
PAUSE_AFTER_FAILURE_SECONDS = 15.0
# If our clock runs ahead, a new token seems to have expired already. Only the server can tell.
_LEAST_LIFE_SECONDS = 60.0
# botocore doesn't say when credentials expire, but renews any that have under ten minutes left.
_UNTOLD_LIFE_SECONDS = 540.0
# Each library has its own errors for a network that is down.
_PASSING = ("ConnectionError", "TimeoutError", "Timeout", "TransportError", "HTTPClientError", "ServiceRequestError")
# azure-identity and botocore keep only the words of one.
_PASSING_WORDS = re.compile(
    r"new connection|timed out|connection (aborted|refused|reset|was closed)|could not connect|non 200 response:? 5",
    re.IGNORECASE,
)
# These write what goes to a token server, or what comes back.
_LOG_SECRETS = (
    *("botocore.auth", "botocore.endpoint", "botocore.parsers", "botocore.utils"),
    *("google.auth.transport.requests", "google.auth.transport._http_client"),
    *("msal.token_cache", "msal.managed_identity", "azure.identity._credentials.chained"),
    *("azure.identity._internal.decorators", "azure.identity._internal.get_token_mixin"),
)


@dataclass(slots=True)
class _Token:
    """A credential, when to fetch the next, and when to stop using it."""

    credential: Credential
    renew_at: float
    use_until: float


class Tokens:
    """The current token of one login, which is renewed a few minutes before it expires."""

    def __init__(self, login: Login, route: Route, clock: Clock) -> None:
        """Set up tokens for a cloud login. Raises `UsageError` if its library is not installed."""
        if not _is_installed(login.module):
            raise UsageError(
                f"No key for {route.name}: {login.or_key}. Your account's usual credentials need an extra. "
                f'In a clone of the project, run: pip install ".[{route.provider}]"'
            )
        self._login = login
        self._clock = clock
        self._provider = route.provider
        self._fetch: Fetch | None = None
        self._token: _Token | None = None
        self._failure: Failure | None = None
        self._turn = anyio.Lock()
        self._thread = anyio.CapacityLimiter(2)  # Not the application's own, which its work may have filled.
        self._fetching = threading.Lock()

    def current(self) -> Credential | None:
        """The current token's credential, or None if it may expire before a request arrives."""
        token = self._token
        return token.credential if token and self._now() < token.use_until else None

    async def fresh(self) -> Credential | Failure:
        """Get a valid token. While one caller renews a token that is still good, the others go on with that."""
        if (not self._is_due() or self._turn.locked()) and (credential := self.current()):
            return credential
        earlier = self._failure
        async with self._turn:
            if self._is_due() and self._failure is earlier:  # Those who waited for a fetch share its failure too.
                with anyio.move_on_after(MAX_FETCH_SECONDS) as limit:
                    await anyio.to_thread.run_sync(self._renew, abandon_on_cancel=True, limiter=self._thread)
                if limit.cancelled_caught:
                    self._fail(TimeoutError(f"none came in {MAX_FETCH_SECONDS:g} s"))
        # With neither, a 401 has just dropped the token. That is no fault, and the caller asks again.
        failure = self._failure if self._failure is not earlier else None
        return self.current() or failure or Failure("cancelled", "The token was dropped before it could be used.")

    def drop(self, refused: Credential) -> None:
        """Forget a refused token, and reopen the library too, which would give the same token from its own cache."""
        if self._token and self._token.credential is refused:
            self._token = self._fetch = None

    def _now(self) -> float:
        return self._clock.now_ms() / 1000

    def _is_due(self) -> bool:
        return self._token is None or self._now() >= self._token.renew_at

    def _renew(self) -> None:
        """Fetch a token if one is due. It runs in a thread that outlives a cancelled caller, so the next finds it
        done."""
        with self._fetching:
            if not self._is_due():
                return
            try:
                with silencing(*_LOG_SECRETS):
                    fetch = self._fetch = self._fetch or self._login.opener(*self._login.arguments)
                    credential, expires_at = fetch()
                checked_key(credential.key, "The token")
            except Exception as error:
                self._fetch = None  # A person may log in meanwhile.
                self._fail(error)
                return
            now = self._now()
            life = _UNTOLD_LIFE_SECONDS if expires_at is None else max(expires_at - now, _LEAST_LIFE_SECONDS)
            renew_at = now + life - min(RENEW_BEFORE_SECONDS, life / 2)
            self._token = _Token(credential, renew_at, now + life - min(LAST_USE_BEFORE_SECONDS, life / 4))

    def _fail(self, error: Exception) -> None:
        if token := self._token:
            token.renew_at = min(self._now() + PAUSE_AFTER_FAILURE_SECONDS, token.use_until)
        said = Secrets(environment_secrets(CLOUD_SECRET_VARIABLES)).remove(str(error) or type(error).__name__)
        said = scrub(" ".join(said.split()), "").rstrip(".")
        lead = f"Can't get credentials for {self._provider}: {said}"
        if _may_pass(error) or _PASSING_WORDS.search(said):
            self._failure = Failure("connection_failed", f"{lead}. Check the network and any proxy.", transient=True)
        else:
            self._failure = Failure("authentication", f"{lead}. {self._login.advice}. Or {self._login.or_key}.")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False


def _may_pass(error: BaseException | None) -> bool:
    for _ in range(10):
        if error is None:
            break
        if getattr(error, "retryable", False) or any(kind.__name__ in _PASSING for kind in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False
