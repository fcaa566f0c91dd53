"""A provider on loopback that follows a script and keeps its own invoice."""

from collections.abc import Mapping
from contextlib import ExitStack
from decimal import Decimal
from types import TracebackType
from typing import Self

import anyio.to_thread
from anyio.from_thread import start_blocking_portal

from actors.errors import UsageError
from orchestrator.testing.loopback import serve
from orchestrator.testing.prices import DEFAULT_PRICES, Prices
from orchestrator.testing.quirks import NO_QUIRKS, Quirks
from orchestrator.testing.received import ReceivedRequest
from orchestrator.testing.responder import Responder
from orchestrator.testing.script import Script

_DUMMY_KEY = "simulated-key"

# Each provider's base URL variable, key variable, and the path that its own SDK expects in a base URL.
_PROVIDERS = {
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", ""),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY", "/v1"),
    "openai-chat": ("OPENAI_BASE_URL", "OPENAI_API_KEY", "/v1"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", ""),
    "openrouter": ("OPENROUTER_BASE_URL", "OPENROUTER_API_KEY", "/openrouter/api/v1"),
    "groq": ("GROQ_BASE_URL", "GROQ_API_KEY", "/groq"),
    "deepseek": ("DEEPSEEK_BASE_URL", "DEEPSEEK_API_KEY", "/deepseek"),
    "mistral": ("MISTRAL_BASE_URL", "MISTRAL_API_KEY", "/mistral"),
    "ollama": ("OLLAMA_BASE_URL", "OLLAMA_API_KEY", "/ollama"),
    "llamacpp": ("LLAMACPP_BASE_URL", "LLAMA_API_KEY", "/llamacpp"),
    "bedrock": ("ANTHROPIC_BEDROCK_BASE_URL", "AWS_BEARER_TOKEN_BEDROCK", "/bedrock"),
    "azure": ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "/azure"),
}
_VERTEX_PATH = "/vertex/v1/projects/simulated/locations/global"
# Each cloud has several SDKs, with variables of their own.
_CLOUD_PATHS = {
    "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "/bedrock/anthropic",
    "AWS_BEDROCK_BASE_URL": "/bedrock/openai/v1",
    "ANTHROPIC_FOUNDRY_BASE_URL": "/azure/anthropic",
    "ANTHROPIC_VERTEX_BASE_URL": "/vertex/v1",
    "GOOGLE_VERTEX_BASE_URL": "/vertex",
}
_CLOUD_VARIABLES = (
    dict.fromkeys(("ANTHROPIC_FOUNDRY_API_KEY", "AZURE_OPENAI_AD_TOKEN"), _DUMMY_KEY)
    | dict.fromkeys(("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"), "simulated")
    | dict.fromkeys(("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"), "global")
)


class SimulatedProvider:
    """A model provider on loopback.

    Serves Anthropic Messages, OpenAI Responses, Chat Completions and Gemini, from a thread of its own.

    `script` is a list of steps, taken in order of arrival; one step, for every request; or a function from the request
    to a step. A function runs on the server's event loop, so it must not block; it may be async. If the script runs out
    or raises, the client gets a 400 and leaving the `with` block raises `ScriptError`. An invalid request takes no
    step.

    `prices` apply to every model, or map model names to prices; other models then don't exist. With
    `keep_bodies=False`, an answered request keeps its prompts and its bill, but not the conversation.
    """

    def __init__(
        self,
        script: Script,
        *,
        prices: Prices | Mapping[str, Prices] = DEFAULT_PRICES,
        window_tokens: int = 200_000,
        quirks: Quirks = NO_QUIRKS,
        keep_bodies: bool = True,
        port: int = 0,
    ) -> None:
        self.prices = prices
        self.window_tokens = window_tokens
        self._responder = Responder(script, prices, window_tokens, quirks, keep_bodies)
        self._invoice = self._responder.invoice
        self._quirks = quirks
        self._port = port

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal(name="simulated-provider"))
            server, self._port = portal.start_task(serve, self._responder.answer, self._port, self._quirks)
            stack.callback(server.cancel)
            self._server = server
            self._running = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._running.close()
        if not self._server.cancelled():
            self._server.result()
        if failure := self._invoice.failure:
            if error is None:
                raise failure
            error.add_note(f"The simulated provider failed first: {failure}")

    @property
    def url(self) -> str:
        if not self._port:
            raise UsageError("The simulated provider has no address yet. Open it with `with` first.")
        return f"http://127.0.0.1:{self._port}"

    def base_url(self, model: str) -> str:
        """The base URL for `provider:model`, as that provider's own SDK takes it."""
        provider = model.partition(":")[0]
        paths = {name: path for name, (_, _, path) in _PROVIDERS.items()} | {"vertex": _VERTEX_PATH}
        if provider not in paths:
            raise UsageError(f"{model!r} names no known provider. Begin it with one of: {', '.join(paths)}.")
        return self.url + paths[provider]

    def environment(self) -> dict[str, str]:
        """Variables that point every provider here, with dummy keys."""
        variables = {"GOOGLE_API_KEY": _DUMMY_KEY}  # a real one would win over GEMINI_API_KEY
        for url_variable, key_variable, path in _PROVIDERS.values():
            variables |= {url_variable: self.url + path, key_variable: _DUMMY_KEY}
        return variables | _CLOUD_VARIABLES | {name: self.url + path for name, path in _CLOUD_PATHS.items()}

    @property
    def requests(self) -> list[ReceivedRequest]:
        """Every request so far, rejected ones too, in order of arrival."""
        return list(self._invoice.requests)

    @property
    def count_requests(self) -> list[ReceivedRequest]:
        """Every request to a counting endpoint. They take no step, cost nothing, and are not among `requests`."""
        return list(self._invoice.count_requests)

    @property
    def invoice_microusd(self) -> int:
        """The total billed. A request is billed in full as soon as its step is chosen, whatever the client does
        next."""
        return self._invoice.microusd

    @property
    def invoice_usd(self) -> Decimal:
        return Decimal(self._invoice.microusd).scaleb(-6)

    @property
    def in_flight(self) -> int:
        return self._invoice.in_flight

    @property
    def peak_in_flight(self) -> int:
        return self._invoice.peak_in_flight

    def wait_for_requests(self, count: int, timeout_seconds: float = 60) -> None:
        """Block until `count` requests have arrived in all. Raises `TimeoutError`."""
        self._invoice.wait_for_requests(count, timeout_seconds)

    async def await_requests(self, count: int, timeout_seconds: float = 60) -> None:
        """`wait_for_requests`, for asyncio and trio."""
        await anyio.to_thread.run_sync(self.wait_for_requests, count, timeout_seconds, abandon_on_cancel=True)
