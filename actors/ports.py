"""The interfaces through which the kernel reaches the outside. `orchestrator` has an adapter for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from actors.context.briefing import Section
from actors.dispatch.endings import Ending
from actors.messages import Message, Search, ToolSpec
from actors.metering.projection import Projection, Sample, Terms

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Route:
    """Where requests go, and so what a card is bound to. `options` are settings that change the price."""

    provider: str
    protocol: str
    endpoint: str
    model: str
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"


@dataclass(frozen=True, slots=True)
class Request:
    """An encoded request, as a provider is given it.

    `head` and each of `messages` came from this provider's own encoders. No message is empty.
    """

    id: str
    head: bytes
    messages: Sequence[bytes]
    max_output_tokens: int


class Progress(Protocol):
    """How a provider reports on a request while it runs. No method blocks."""

    def sending(self) -> None:
        """Call just before the first byte of the request is written. If it raises, write nothing and let it pass."""

    def answering(self, provider_request_id: str) -> None:
        """Call once, when the body of a successful response begins."""

    def receiving(self) -> None:
        """Call whenever bytes of the response arrive, so that a drain waits for a reply that shows no text yet."""

    def text(self, delta: str) -> None:
        """Call with each piece of visible text."""

    @property
    def is_watched(self) -> bool:
        """Whether anybody hears of reasoning and searches. If not, a provider may spare itself the two calls below."""

    def reasoning(self, delta: str) -> None:
        """Call with each piece of the model's reasoning, or of a summary of it. None of it goes to `text`."""

    def searched(self, search: Search) -> None:
        """Call when the provider has run a web search."""


class Provider(Protocol):
    """One model on one route, with its settings."""

    @property
    def route(self) -> Route: ...

    @property
    def unbounded(self) -> str | None:
        """What in these settings leaves a request's cost with no bound, such as a provider-side tool."""

    def encode_head(self, system: str, tools: Sequence[ToolSpec], *, cache: bool) -> bytes:
        """The part of the body that is the same on every turn. `cache` allows cache breakpoints."""

    def encode_message(self, message: Message, *, breakpoint: bool = False) -> bytes:
        """Comma-separated JSON values that depend on this message alone, or nothing if it has no content."""

    async def send(self, request: Request, progress: Progress) -> Ending:
        """Make one attempt, within the provider's own deadline. Never retry."""


class CountingProvider(Protocol):
    """A provider that can say, free of charge, how many input tokens a request has."""

    @property
    def counts_tokens(self) -> bool: ...

    async def count(self, request: Request) -> int | None:
        """The provider's own count, with no margin. None, within a few seconds, if it gives none that can be used."""


class Pricing(Protocol):
    """The holder of the cards and the HMAC key.

    Both methods run on the event loop for every request, so they are quick.
    """

    def terms(self, route: Route, at_ms: int) -> Terms:
        """The terms of the route's exact, active, verified card. Raises `NoVerifiedCard`."""

    def project(self, sample: Sample) -> Projection:
        """Price a sample under its own card, even one since expired or revoked. Raises `UnpricedUsage`."""


class Trust(Protocol):
    """The holder of the keys that seal the record and check signatures.

    Called from the event loop and from the record's thread.
    """

    def seal(self, content: bytes) -> str: ...

    def verify(self, content: bytes, seal: str) -> bool: ...

    def verify_operator(self, statement: bytes, signature: str) -> bool:
        """Whether the operator's signing key signed `statement`."""


@dataclass(frozen=True, slots=True)
class Sealed:
    """A stored ledger entry, or a part of a checkpoint, as of sequence number `seq`.

    A new entry whose UTC day may differ from that of the entry before it has its day in `opens_day`, counted from 1970.
    """

    seq: int
    body: bytes
    seal: str
    opens_day: int | None = None


class Transaction(Protocol):
    """One atomic, durable change to the record. Its methods block, and raise `RecordError`."""

    @property
    def process(self) -> str:
        """The name of the lock that shows this orchestrator to be alive. A lost lock's name is never used again."""

    def is_alive(self, process: str) -> bool: ...

    def flush(self) -> None:
        """Send the writes that were put off."""

    def finish(self) -> None:
        """Send the last writes, as `flush` does. Nothing follows, so the commit may go with them."""

    def savepoint(self) -> AbstractContextManager[None]:
        """A block whose writes are all sent by its end, and are undone if it raises."""

    def is_own_failure(self, error: BaseException) -> bool:
        """Whether the error is the record's, such as a full disk, and not that of the statement which met it."""

    def lock_trees(self, trees: Sequence[str], first: Callable[[], object] | None = None) -> Mapping[str, int]:
        """Keep other writers out of these trees until the end, and give each one's last sequence number, or 0.

        `first` is called before this returns. Its statements follow the locks, and may go out together with them.
        """

    def read_ahead(self, unread: Mapping[str, range]) -> None:
        """A hint that these trees' checkpoint heads and these entries are read next, and may be fetched together."""

    def entries(self, tree: str, after_seq: int, limit: int) -> Sequence[Sealed]: ...

    def append_entries(self, tree: str, entries: Iterable[Sealed]) -> None:
        """Add entries to a tree's ledger. The transaction fails if one of the sequence numbers is taken."""

    def checkpoint_part(self, tree: str, key: str) -> Sealed | None: ...

    def checkpoint_parts(self, tree: str, keys: Sequence[str]) -> Mapping[str, Sealed]:
        """Fetch the parts that exist among `keys`, of which there are one to a few hundred, in one round trip."""

    def save_checkpoint(self, tree: str, parts: Mapping[str, Sealed]) -> None: ...


Tx_co = TypeVar("Tx_co", bound=Transaction, covariant=True)


class Record(Protocol[Tx_co]):
    """The durable store of the ledgers."""

    async def transact(self, work: Callable[[Tx_co], T]) -> T:
        """Run `work` once, off the event loop, and return when its writes are durable. Raises `RecordError`."""


@dataclass(frozen=True, slots=True)
class SourceQuery:
    """What a source is asked for: material for `prompt`, within these ceilings."""

    prompt: str
    max_bytes: int
    max_entries: int


class Source(Protocol):
    """A supplier of material for a session's briefing.

    A small window lowers the query's ceilings below the source's own.
    """

    @property
    def name(self) -> str: ...

    @property
    def max_bytes(self) -> int: ...

    @property
    def max_entries(self) -> int: ...

    async def load(self, query: SourceQuery) -> Section: ...
