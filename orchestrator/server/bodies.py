"""What clients may send, and reading it within the limits."""

from typing import Annotated, Literal, TypeVar

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request

from actors.money import MAX_USD
from orchestrator.server.policy import Limits
from orchestrator.server.refusals import Refusal, invalid
from orchestrator.tags import MAX_TAGS, MAX_VALUE_CHARACTERS

M = TypeVar("M", bound=BaseModel)

Key = Annotated[str, Field(min_length=1, max_length=512)]
PromptText = Annotated[str, Field(pattern=r"[^\s\x1c-\x1f]")]
MaxUsd = Annotated[
    Annotated[float, Field(ge=0, le=MAX_USD)] | Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]{1,6})?$")] | None,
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


class NewRun(Body):
    """A request to run a session."""

    prompt: PromptText | None = Field(None, description="With none, the session goes on from where it stopped.")
    mode: Literal["wait", "stream", "background"] = Field(
        "wait", description="Answer with the ended run, with its events, or at once."
    )
    key: Key | None = Field(None, description="The same key gives the same run again, so a retry pays nothing.")
    cancel_on_disconnect: bool = Field(False, description="Cancel the run if this request's connection drops.")


class NewJob(Body):
    """A request for a job."""

    prompts: list[PromptText] = Field(min_length=1, max_length=10_000)
    agent: str | None = Field(None, description="It may be left out if only one agent is on offer.")
    max_usd: MaxUsd = None
    max_usd_each: MaxUsd = None
    key: Key | None = Field(None, description="The same key gives the same job again.")
    tags: TagValues = None


class Decision(Body):
    """A decision on a tool call that waits."""

    approve: bool
    note: str = Field("", max_length=4_000, description="What the model is told of a denial.")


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


async def read_body(request: Request, shape: type[M], limits: Limits) -> M:
    # A page on another site can't send this type unasked, so a host that signs in by cookie is safe from it.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "unsupported_media_type", "Send a body, if only {}, with Content-Type: application/json.")
    too_large = Refusal(413, "body_too_large", f"A body can have at most {limits.body_bytes:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limits.body_bytes):
        raise too_large
    data = bytearray()
    with anyio.move_on_after(limits.stall_seconds) as waiting:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limits.body_bytes:
                raise too_large
    if waiting.cancelled_caught:
        raise Refusal(408, "body_too_slow", f"The body did not arrive within {limits.stall_seconds:g} seconds.")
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
        if fault["type"] == "extra_forbidden":
            reasons[field] = "There is no such field"
        elif field.startswith("max_usd"):
            reasons[field] = "Give an amount of dollars, zero or more, such as 1.50"
        elif fault["type"] == "string_pattern_mismatch":
            reasons[field] = "A prompt can't be empty"
        else:
            reasons[field] = fault["msg"]
    return invalid(" ".join(f"{field}: {reason}." for field, reason in reasons.items()))
