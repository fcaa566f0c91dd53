"""The four ways in which a request ends."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from actors.messages import Reply
from actors.usage import Usage

NO_REPLY = Reply("")

FailureKind = Literal[
    "authentication",
    "no_credit",
    "rate_limited",
    "repeated_losses",
    "context_overflow",
    "provider_error",
    "connection_failed",
    "no_file_descriptors",
    "timeout",
    "stream_cut",
    "malformed_reply",
    "usage_missing",
    "cancelled",
    "crashed",
]


@dataclass(frozen=True, slots=True)
class Failure:
    """Why no whole reply came. `message` is for people: the cause and the next step, and never a key.

    `is_over_account_limit` says that the request alone is larger than the account allows, so another model may take it.
    `is_corrected` says that the provider's next request will be in another form, which the server may take.
    `may_be_the_schemas` says that the request had an output's schema, and might succeed without it.
    """

    kind: FailureKind
    message: str
    transient: bool = False
    retry_after_seconds: float | None = None
    is_over_account_limit: bool = False
    is_corrected: bool = False
    may_be_the_schemas: bool = False


@dataclass(frozen=True, slots=True)
class Metered:
    """The ending with final usage. With a `failure`, the stream reported an error too, and `reply` is not whole.

    `modifiers` names what else the provider reported that changes a price, such as "service_tier=flex".
    `reported_microusd` is what the provider itself says that it charged, if it says.
    """

    usage: Usage
    reply: Reply = NO_REPLY
    served_model: str = ""
    modifiers: tuple[str, ...] = ()
    failure: Failure | None = None
    provider_request_id: str = ""
    reported_microusd: int | None = None


@dataclass(frozen=True, slots=True)
class NeverSent:
    """The ending of a request of which no byte was written."""

    failure: Failure


@dataclass(frozen=True, slots=True)
class Rejected:
    """The protocol's own error reply. It counts as lost unless the card lists `status` as unbilled."""

    status: int
    failure: Failure
    provider_request_id: str = ""


@dataclass(frozen=True, slots=True)
class Lost:
    """The ending of a request that may have been billed, with no final usage. `reply` is set if the reply came whole.

    `look_up` is set if the provider can be asked for the usage afterwards. It runs once the loss is on its way to the
    record, gives up by itself, and what it finds replaces the loss.
    """

    failure: Failure
    reply: Reply | None = None
    provider_request_id: str = ""
    look_up: Callable[[], Awaitable[Metered | None]] | None = field(default=None, compare=False, repr=False)


Ending = Metered | NeverSent | Rejected | Lost
