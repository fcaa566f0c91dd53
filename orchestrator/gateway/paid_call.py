"""A call that costs money: it is bounded, held, passed on and metered, through the budget's front door."""

import math
from dataclasses import dataclass, replace

import anyio

from actors.budget.admission import CardExpired, MustWait, NotAdmitted, Quote, Refused, RouteRests, Shortfall, Unbounded
from actors.budget.client import Budget
from actors.budget.entries import Tags
from actors.budget.messages import Ended
from actors.context.assembly import counted_bound_tokens
from actors.dispatch.actor import CANCELLED, Permit
from actors.dispatch.endings import Ending, Metered, NeverSent
from actors.errors import NoVerifiedCard, RecordError, UnverifiedRecord
from actors.metering.projection import Terms
from actors.ports import Request as Counted
from actors.ports import Route
from orchestrator.gateway import headers, stops
from orchestrator.gateway.bodies.reading import Body
from orchestrator.gateway.calls import Call
from orchestrator.gateway.client import Client, Gone, Request
from orchestrator.gateway.payer import Payer
from orchestrator.gateway.refusal import Refusal
from orchestrator.gateway.relay import Relay
from orchestrator.gateway.upstreams import SETTINGS, Target, Upstreams
from orchestrator.providers.advice import Asked
from orchestrator.providers.counting import has_own_count
from orchestrator.providers.decoders.decoder import Source
from orchestrator.providers.decoders.embeddings import EmbeddingsDecoder
from orchestrator.providers.protocols import DECODERS
from orchestrator.providers.wire_json import dump_large

# How long a request waits for a paused route. Clients have their own retries and fallbacks for a longer wait.
PATIENCE_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Setup:
    """What all the calls of one gateway share."""

    budget: Budget
    upstreams: Upstreams
    max_output_tokens: int
    wait_seconds: float


class PaidCall:
    """One such request, and its exchange's `Progress`."""

    _permit: Permit
    _quote: Quote
    _target: Target
    relay: Relay
    is_watched = False

    def __init__(self, setup: Setup, payer: Payer, client: Client, request: Request, call: Call, body: Body) -> None:
        self._waiting = anyio.CancelScope(deadline=anyio.current_time() + setup.wait_seconds)
        self.has_left = False
        self._setup = setup
        self._payer = payer
        self._client = client
        self._request = request
        self._call = call
        self._body = body
        self._waits_at: str | None = None
        self._cap_was_too_low = False
        self._counted: Counted | None = None
        self._ending: Ending | None = None

    async def run(self) -> Ending:
        """The ending of a request that was admitted, once it is booked. Raises `Refusal` or `Gone`."""
        route = self._setup.upstreams.route(self._call.provider, self._body.model)
        if self._payer.allows and not self._payer.allows(route.name):
            message = f"This API key may not use {route.name}. Use another model, or ask for a key that allows it."
            raise Refusal(403, "model_not_allowed", message)
        tags = tuple(tag for tag in headers.tags_in(self._request.headers) if tag[0] not in self._payer.fixed_tags)
        try:
            return await self._conclude(await self._admitted(route, tags))
        except UnverifiedRecord as error:
            return await self._conclude(Refused("unverified_record", self._payer.tree, str(error)))
        except RecordError:
            if self.has_left and self._ending:  # The supervisor books it when the record is back.
                return self._ending
            raise

    def wind_down(self) -> None:
        """Refuse the request if it still waits. This is called repeatedly while the gateway stops.

        A reply that isn't streamed is silent until it is whole, so a drain must not cut it while its client waits.
        """
        if self._waiting.deadline < math.inf:
            self._waiting.cancel()
        elif self.has_left and not (self.relay.status or self._client.has_hung_up()):
            self._permit.receiving()

    def give_up_if_gone(self) -> None:
        """Ends the wait of a request whose client has hung up. Otherwise that is seen only when its turn comes."""
        if self._waiting.deadline < math.inf and self._client.has_hung_up():
            self._waiting.cancel()

    def sending(self) -> None:
        self._permit.sending()
        self.has_left = True

    def answering(self, provider_request_id: str) -> None:
        self._permit.answering(provider_request_id)

    def receiving(self) -> None:
        self._permit.receiving()

    def text(self, delta: str) -> None: ...

    def reasoning(self, delta: str) -> None: ...

    def searched(self, search: object) -> None: ...

    async def _admitted(self, route: Route, tags: Tags) -> Ended | NotAdmitted:
        """Spend the request, retrying only while no byte has left: after a changed card, a withdrawn hold or a lost
        lock."""
        deadline, may_ask_again = self._waiting.deadline, True
        with self._waiting:
            while True:
                self._prepare(route, tags, deadline)
                try:
                    verdict = await self._spend()
                except RecordError:
                    self._payer.forget_lock()
                    if self.has_left or not may_ask_again:
                        raise
                    verdict, may_ask_again = CardExpired(), False
                is_withdrawn = isinstance(verdict, Ended) and verdict.ending == NeverSent(CANCELLED)
                if self._cap_was_too_low or not (is_withdrawn or isinstance(verdict, CardExpired)):
                    return verdict
                if self._client.has_hung_up():
                    raise Gone
                self._waiting.deadline = deadline
        if self._client.has_hung_up():
            raise Gone
        if anyio.current_time() < deadline:
            raise stops.shutting_down()
        raise stops.waited_in_vain(self._setup.wait_seconds, self._waits_at)

    def _prepare(self, route: Route, tags: Tags, deadline: float) -> None:
        quote = self._quoted(route)
        patience_ms = max(0, int(1000 * min(PATIENCE_SECONDS, deadline - anyio.current_time())))
        self._quote = replace(headers.widened(quote, self._request.headers), patience_ms=patience_ms, tags=tags)
        self._target = self._setup.upstreams.target(route)
        key, hides_usage = self._target.upstream.key, self._body.hides_usage
        self.relay = Relay(self._client, self._request, key, hides_usage=hides_usage)

    def _quoted(self, route: Route) -> Quote:
        asked: list[Route] = []

        def terms_of(route: Route) -> Terms:
            asked.append(route)
            return self._setup.budget.terms(route)

        try:
            return self._body.quote(route, terms_of, self._setup.max_output_tokens)
        except NoVerifiedCard as error:
            raise Refusal(402, "no_verified_rate_card", str(error), route=asked[0]) from None

    async def _spend(self) -> Ended | NotAdmitted:
        run = await self._payer.begin(self._setup.budget)
        count = self._count if self._call.kind == "generate" and self._target.encoder.counting else None
        try:
            return await run.spend(self._quote, self._send, count=count, on_notice=self._hear)
        finally:
            run.end()

    def _hear(self, notice: MustWait) -> None:
        self._waits_at = notice.ceiling

    async def _count(self) -> int | None:
        encoder, upstream = self._target.encoder, self._target.upstream
        document = self._body.to_count(self._quote)
        if not (document and encoder.counting and has_own_count(upstream.route)):
            return None
        compact = dump_large(document)
        self._counted = Counted("", b"", (compact,), 0)
        post = self._target.post("POST", encoder.counting.path, self._request.headers)
        count = await upstream.counts.count(encoder, encoder.counting, post, self._counted, lambda: compact)
        # A field that the provider's count doesn't take, such as an output's schema, may still be input.
        uncounted = {name: value for name, value in document.items() if name not in encoder.counting.fields}
        return count and counted_bound_tokens(count) + len(dump_large(uncounted))

    async def _send(self, permit: Permit) -> Ending:
        """Send the request upstream. This runs on the dispatch actor's task."""
        if self._waiting.cancel_called or self._client.has_hung_up():
            return NeverSent(CANCELLED)
        self._permit, self._waiting.deadline = permit, math.inf
        call, cap, upstream = self._call, permit.max_output_tokens, self._target.upstream
        if (data := self._body.to_send(self._quote, cap)) is None:
            self._cap_was_too_low = True
            return NeverSent(CANCELLED)
        if permit.lowered_by:
            self.relay.own_headers[headers.LOWERED_CAP] = str(cap)
        asked, decoder_type = Asked(upstream.route, SETTINGS, cap), DECODERS[call.protocol]
        source = Source(upstream.is_openrouter, asked=asked, is_passed_on=True)
        decoder = (EmbeddingsDecoder if call.kind == "embed" else decoder_type)("", cap * self._body.choices, source)
        post = self._target.post(call.method, call.path, self._request.headers)
        self._ending = await upstream.exchange(post, lambda: data, asked, decoder, self, self.relay)
        if self._counted and isinstance(self._ending, Metered):
            upstream.counts.compare(upstream.route, self._counted, self._ending.usage)
        return self._ending

    async def _conclude(self, verdict: Ended | NotAdmitted) -> Ending:
        match verdict:
            case Ended(shortfall=Shortfall() as shortfall) if self._cap_was_too_low:
                raise await self._worded(Refused("max_usd", shortfall.ceiling, shortfall=shortfall))
            case Ended(ending, shortfall, closed):
                if closed:
                    self._payer.note_stop(stop := await self._worded(closed))
                    if not self.relay.status:  # With no answer to pass on, spare the client a retry that must fail.
                        raise stop
                elif shortfall and isinstance(ending, Metered) and ending.reply.stop == "length":
                    statement = await self._setup.budget.statement(self._payer.tree, self._payer.account)
                    self._payer.note_stop(stops.cut_short(statement, shortfall, self._permit.max_output_tokens))
                return ending
            case Refused() if self.has_left and self._ending:  # The ledger was found damaged as it was booked.
                self._payer.note_stop(await self._worded(verdict))
                return self._ending
            case Refused():
                raise await self._worded(verdict)
            case RouteRests():
                raise stops.route_rests(self._quote.route.name, verdict)
            case Unbounded() | CardExpired():
                raise AssertionError("Every quote has a card and a bound.")

    async def _worded(self, refusal: Refused) -> Refusal:
        if refusal.reason == "shutting_down":
            return stops.shutting_down()
        statement = await self._setup.budget.statement(self._payer.tree, self._payer.account)
        return stops.refused(refusal, statement, self._payer.account)
