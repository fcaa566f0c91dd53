"""What clients may send, and reading it within the limits."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

import anyio
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError
from starlette.requests import Request

from actors.money import MAX_USD
from orchestrator.server.policy import Limits
from orchestrator.server.refusals import Refusal, invalid
from orchestrator.tags import MAX_TAGS, MAX_VALUE_CHARACTERS
from orchestrator.tools.media import MAX_FILES, MAX_NAME_CHARACTERS

M = TypeVar("M", bound=BaseModel)

_BASE64 = re.compile(rb'"base64"\s*:\s*"[^"]*')

Key = Annotated[str, Field(min_length=1, max_length=512)]
PromptText = Annotated[str, Field(pattern=r"[^\s\x1c-\x1f]")]
Usd = Annotated[float, Field(ge=0, le=MAX_USD)] | Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]{1,6})?$")]
MaxUsd = Annotated[
    Usd | None,
    Field(description="Dollars, rounded down to a millionth. At most the agent's own ceiling, which is the default."),
]
TagValues = Annotated[
    dict[str, Annotated[str, Field(min_length=1, max_length=MAX_VALUE_CHARACTERS)]] | None,
    Field(
        max_length=MAX_TAGS, description="Names and values by which the operator groups cost. They are never erased."
    ),
]


class Body(BaseModel):
    """A request's JSON body."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class NewSession(Body):
    """A request for a session."""

    agent: str | None = Field(None, description="It may be left out if only one agent is on offer.")
    max_usd: MaxUsd = None
    key: Key | None = Field(None, description="The same key, with the same history, gives the same session again.")
    history: Key | None = Field(
        None, description="The id of a session of yours to go on from, under a new ceiling. Its agent is the default."
    )
    tags: TagValues = None


class NewFork(Body):
    """A request for a fork."""

    agent: str | None = Field(None, description="By default, the parent's.")
    max_usd: MaxUsd = None
    key: Key | None = Field(None, description="The same key gives the same fork again.")


class InlineImage(Body):
    """A PNG, JPEG, GIF or WebP image. No path or address is taken."""

    base64: str = Field(description="The file's bytes.")


class InlineDocument(Body):
    """A PDF. No path or address is taken."""

    base64: str = Field(description="The file's bytes.")
    name: str = Field("document.pdf", max_length=MAX_NAME_CHARACTERS, description="What the model is told.")


class WithFiles(Body):
    """A body that may have files, which go before its text."""

    documents: list[InlineDocument] = Field([], max_length=MAX_FILES)
    images: list[InlineImage] = Field([], max_length=MAX_FILES)

    def file_characters(self) -> int:
        """The length of all the base64 in the body."""
        return sum(len(each.base64) for each in self.documents) + sum(len(each.base64) for each in self.images)


class NewRun(WithFiles):
    """A request to run a session."""

    prompt: PromptText | None = Field(None, description="With none, the session goes on from where it stopped.")
    mode: Literal["wait", "stream", "background"] = Field(
        "wait", description="Answer with the ended run, with its events, or at once."
    )
    key: Key | None = Field(None, description="The same key gives the same run again, so a retry pays nothing.")
    cancel_on_disconnect: bool = Field(False, description="Cancel the run if this request's connection drops.")


class JobPrompt(WithFiles):
    """A prompt with files of its own."""

    text: PromptText


def _form(prompt: object) -> str:
    return "object" if isinstance(prompt, dict | JobPrompt) else "text"


_AnyPrompt = Annotated[Annotated[PromptText, Tag("text")] | Annotated[JobPrompt, Tag("object")], Discriminator(_form)]


class NewJob(WithFiles):
    """A request for a job. Its own `documents` and `images` go with every prompt."""

    prompts: list[_AnyPrompt] = Field(min_length=1, max_length=10_000)
    agent: str | None = Field(None, description="It may be left out if only one agent is on offer.")
    max_usd: MaxUsd = None
    max_usd_each: MaxUsd = None
    key: Key | None = Field(None, description="The same key gives the same job again.")
    tags: TagValues = None

    def file_characters(self) -> int:
        return super().file_characters() + sum(
            each.file_characters() for each in self.prompts if not isinstance(each, str)
        )


class NewTopUp(Body):
    """A request for a new ceiling on the rest of a job."""

    max_usd: Usd = Field(description="The most that the job may spend from now on. It replaces what is left.")
    key: Key | None = Field(None, description="The same key grants nothing more, so send one to repeat safely.")


class Decision(Body):
    """A decision on a tool call that waits."""

    approve: bool
    note: str = Field("", max_length=4_000, description="What the model is told with the decision.")


class Query(BaseModel):
    """A request's query parameters."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Count(Query):
    """A limit on a list's length."""

    limit: int = Field(100, ge=1, le=1_000)


class Page(Count):
    """One page of a list."""

    after: str = Field("", description="The id of the last item of the page before.")


class ItemPage(Count):
    """One page of a job's items."""

    after: int = Field(0, ge=0, lt=2**31, description="The position of the last item of the page before.")


async def read_body(request: Request, shape: type[M], limits: Limits, take: Callable[[int], None]) -> M:
    """Read and parse a body. `take` is told of the bytes that come past the limit of a body without files."""
    file_characters = base64_characters(limits.file_bytes) if issubclass(shape, WithFiles) else 0
    files = f", and files of {limits.file_bytes:,} bytes in all" if issubclass(shape, WithFiles) else ""
    too_large = Refusal(413, "body_too_large", f"A body can have at most {limits.body_bytes:,} bytes{files}.")
    data = await receive_json(request, limits.body_bytes + file_characters, too_large, limits, take)
    if len(data) > limits.body_bytes and len(_BASE64.sub(b"", data)) > limits.body_bytes:  # Cheaper than parsing it.
        raise too_large
    body = parse_body(data, shape)
    of_files = body.file_characters() if isinstance(body, WithFiles) else 0
    if of_files > file_characters or len(data) - of_files > limits.body_bytes:
        raise too_large
    return body


def base64_characters(size_bytes: int) -> int:
    return (size_bytes + 2) // 3 * 4


async def receive_json(
    request: Request, max_bytes: int, too_large: Refusal, limits: Limits, take: Callable[[int], None]
) -> bytearray:
    # A page on another site can't send this type unasked, so a host that signs in by cookie is safe from it.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "unsupported_media_type", "Send a body, if only {}, with Content-Type: application/json.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > max_bytes):
        raise too_large
    data = bytearray()
    with anyio.move_on_after(limits.stall_seconds) as waiting:
        async for chunk in request.stream():
            data += chunk
            if len(data) > max_bytes:
                raise too_large
            take(min(len(chunk), max(0, len(data) - limits.body_bytes)))
    if waiting.cancelled_caught:
        raise Refusal(408, "body_too_slow", f"The body did not arrive within {limits.stall_seconds:g} seconds.")
    return data


def parse_body(data: bytearray, shape: type[M]) -> M:
    try:
        return shape.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _explained(error) from None


def read_query(request: Request, shape: type[M]) -> M:
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise invalid("Give each query parameter once.")
    try:
        return shape.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise _explained(error) from None


def _explained(error: ValidationError) -> Refusal:
    faults = error.errors(include_url=False, include_input=False, include_context=False)
    if faults[0]["type"] == "json_invalid":
        return Refusal(400, "invalid_json", f"{faults[0]['msg']}.")
    reasons: dict[str, str] = {}
    for fault in faults[:5]:
        field = str(fault["loc"][0])[:64] if fault["loc"] else "body"
        if {"documents", "images"} & {*fault["loc"]} and fault["type"] != "too_long":
            reasons[field] = (
                'Give files as a list of {"base64": "..."}, with a name for a PDF. No path or address is taken'
            )
        elif fault["type"] == "extra_forbidden":
            reasons[field] = "There is no such field"
        elif field.startswith("max_usd"):
            reasons[field] = "Give an amount of dollars, zero or more, such as 1.50"
        elif fault["type"] == "string_pattern_mismatch":
            reasons[field] = "A prompt can't be empty"
        else:
            reasons[field] = fault["msg"]
    return invalid(" ".join(f"{field}: {reason}." for field, reason in reasons.items()))
