"""A provider's own count of a request's input, and when it is not to be asked for or believed."""

import re
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from actors.context.assembly import counted_bound_tokens
from actors.dispatch.endings import Failure
from actors.ports import Request, Route
from actors.usage import Usage
from orchestrator import log
from orchestrator.providers.routes import is_clouds_own, is_loopback, is_makers_own
from orchestrator.providers.wire_json import dump, load

if TYPE_CHECKING:  # The loop imports this file, and must not load the connections with it.
    from orchestrator.providers.encoders.encoder import Counting, Encoder
    from orchestrator.providers.post import Post
    from orchestrator.providers.queries import Queries

REST_SECONDS = 30.0
MAX_REMEMBERED_COUNTS = 16_384
# Text has 2 to 10 bytes a token. A count far below that is of something else.
MAX_BYTES_PER_TOKEN = 32
FRAMING_BYTES = 1_024

_EVERY_MODEL = ""
_OF_ONE_KEY = (401, 402, 403, 429)  # One tenant's trouble says nothing of the others' counts.
_OF_ONE_REQUEST = (400, 413, 422)
_PDF_MARKS = (b'"media_type":"application/pdf"', b'"file_data":"')
# Images, and reasoning that the provider may leave out. Inside a string, these quotes would be escaped.
_NOT_TEXT = re.compile(rb'"(?:data|file_data|image_url|signature|encrypted_content|thoughtSignature)":"[^"]*"')
# The first choice passes over an image's `data`. The other `data` is Anthropic's redacted thinking.
_SEALED_THINKING = re.compile(
    rb'"media_type":"[^"]*","data":|"(?:data|signature|encrypted_content|thoughtSignature)":"([^"]*)"'
)
# Gemini has counted an image as 258 tokens, and then billed each of its tiles.
_GEMINI_IMAGE = b'{"inlineData":'


def has_own_count(route: Route) -> bool:
    """Whether the route's token count can be trusted. A remote proxy may not count with the tokenizer that bills."""
    return is_makers_own(route) or is_clouds_own(route) or is_loopback(route.endpoint)


class CountFailed(Exception):
    """The error for a request with a PDF whose count was refused, or can't be had just now.

    Nothing else bounds a PDF well, so its caller must not take either for a provider that doesn't count.
    """

    def __init__(self, status: int) -> None:
        answer = f"HTTP {status}" if status else "no answer"
        if status in _OF_ONE_REQUEST:
            cause = f"The provider refused to count the request ({answer}). Its PDF may be damaged or encrypted."
        else:
            cause = f"The provider can't count tokens just now ({answer})."
        self.failure = Failure("provider_error", cause, transient=status not in _OF_ONE_REQUEST)


class Counts:
    """The counts of one endpoint's models. After a failure they rest for a while, except for requests with a PDF."""

    def __init__(self, queries: "Queries") -> None:
        self._queries = queries
        self._rests_until: dict[str, float] = {}
        self._unsound: set[str] = set()
        self._silences = 0
        self._counted: dict[int, int] = {}  # Counts that await their reply, oldest first.

    def is_available(self, model: str) -> bool:
        return model not in self._unsound

    async def count(
        self, encoder: "Encoder", counting: "Counting", post: "Post", request: Request, make_body: Callable[[], bytes]
    ) -> int | None:
        """Ask the provider to count a request's tokens. `make_body` gives it as compact JSON. Raises `CountFailed`."""
        model, silences = encoder.route.model, self._silences
        if any(_GEMINI_IMAGE in message for message in request.messages):
            return None
        has_pdf = any(mark in message for message in request.messages for mark in _PDF_MARKS)
        if not self._may_ask(model, has_pdf):
            return None
        async with self._queries.turns:
            if not self._may_ask(model, has_pdf):
                return None
            if has_pdf and self._silences > silences:  # Or each of a long queue would wait out a silence of its own.
                raise CountFailed(0)
            body = make_body()
            status, document, headers = await self._queries.ask(post, dump(encoder.to_count(load(body))))
            tokens = document.get(counting.answer_field) if status == 200 and isinstance(document, dict) else None
            if type(tokens) is not int or not (
                _is_plausible(tokens, body) and _is_makers(encoder.route, counting, headers)
            ):
                self._fail(encoder.route, status, has_own_key=post.has_own_key, has_pdf=has_pdf)
                return None
        # Thinking that is sent back is billed as input at its full length, which a count may not see.
        tokens += sum(map(len, _SEALED_THINKING.findall(body)))
        if len(self._counted) >= MAX_REMEMBERED_COUNTS:
            del self._counted[next(iter(self._counted))]
        self._counted[_identity(model, request)] = tokens
        return tokens

    def compare(self, route: Route, request: Request, usage: Usage) -> None:
        """A model whose bill has passed the bound from its count is never counted again."""
        counted = self._counted.pop(_identity(route.model, request), None) if self._counted else None
        # With searches, the usage is a sum over several calls, of which only the first was counted.
        if counted is not None and not usage.web_searches and usage.all_input_tokens > counted_bound_tokens(counted):
            self._unsound.add(route.model)
            log.warn("counting_stopped", model=route.name, counted_tokens=counted, input_tokens=usage.all_input_tokens)

    def _may_ask(self, model: str, has_pdf: bool) -> bool:
        rests_until = max(self._rests_until.get(model, 0.0), self._rests_until.get(_EVERY_MODEL, 0.0))
        return self.is_available(model) and (has_pdf or monotonic() >= rests_until)

    def _fail(self, route: Route, status: int, *, has_own_key: bool, has_pdf: bool) -> None:
        self._silences += status == 0
        if not ((has_own_key and status in _OF_ONE_KEY) or (has_pdf and status in _OF_ONE_REQUEST)):
            self._rests_until[route.model if 200 <= status < 500 else _EVERY_MODEL] = monotonic() + REST_SECONDS
        if has_pdf and (status in (0, 408, 429, *_OF_ONE_REQUEST) or (status >= 500 and status != 501)):
            raise CountFailed(status)


def _is_makers(route: Route, counting: "Counting", headers: dict[str, str]) -> bool:
    """Whether a count came from the model's maker. A proxy on loopback may give its own guess, at half of the bill."""
    name, beginning = counting.makers_header
    return is_makers_own(route) or is_clouds_own(route) or headers.get(name, "").startswith(beginning)


def _is_plausible(tokens: int, body: bytes) -> bool:
    text_bytes = len(_NOT_TEXT.sub(b"", body)) - FRAMING_BYTES
    return 0 < tokens < 2**31 and tokens * MAX_BYTES_PER_TOKEN >= text_bytes


def _identity(model: str, request: Request) -> int:
    """A hash that identifies a request, which has no id until it is admitted, after its count."""
    return hash((model, request.head, *request.messages))
