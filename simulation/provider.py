"""The Provider port. It bills at the first byte, often the very most that it may, and then may fail to say so."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import trio

from actors.dispatch.endings import Ending, Failure, Lost, Metered, NeverSent, Rejected
from actors.messages import Message, Reply, ToolCall, ToolResults, ToolSpec
from actors.ports import Progress, Request, Route
from actors.usage import NO_USAGE, Usage
from simulation.audit import AFTER_LOSS, SLOTS
from simulation.cards import Model, price_microusd
from simulation.invoice import NO_BOUND, Bill

if TYPE_CHECKING:
    from simulation.process import Process

_PREAMBLE_TOKENS = 1_024
_CALLS = (ToolCall("1", "look", "{}"),)
_FATES = (
    "stream cut",
    "reply without usage",
    "rejection 429",
    "rejection 500",
    "Retry-After of an hour",
    "bill above the bound",
    "unpriced usage",
    "dispatch crash after sending",
    "dispatch returns nonsense",
)
_REJECTIONS = {"rejection 429": (429, 0.05), "Retry-After of an hour": (429, 3600), "rejection 500": (500, None)}


class Endpoint:
    """One model, as one process reaches it."""

    def __init__(self, process: "Process", model: Model) -> None:
        self.model = model
        self.unbounded = model.unbounded
        self._process = process
        self._world = process.world
        self._route = Route("simulated", "simulated", model.endpoint, model.name)

    @property
    def route(self) -> Route:
        self._process.tripwire()
        return self._route

    def encode_head(self, system: str, tools: Sequence[ToolSpec], *, cache: bool) -> bytes:
        return system.encode()

    def encode_message(self, message: Message, *, breakpoint: bool = False) -> bytes:
        self._process.tripwire()
        if self._world.injects("encoding error"):
            raise self._world.fault()
        return (message.results[0] if isinstance(message, ToolResults) else message).text.encode()

    async def send(self, request: Request, progress: Progress) -> Ending:
        process, model = self._process, self.model
        bill = process.audit.bills[request.id]
        process.audit.dispatched(bill)
        process.in_flight[model.endpoint] += 1
        if process.in_flight[model.endpoint] > process.max_in_flight:
            self._world.fail(SLOTS, f"{bill.id} is one too many")
        self._world.states["last slot taken"] += process.in_flight[model.endpoint] == process.max_in_flight
        closes = False
        try:
            ending = await self._exchange(bill, request, progress)
            if isinstance(ending, Metered) and ending.usage != NO_USAGE:
                bill.ending = "metered"
                closes = bool(ending.modifiers) or price_microusd(bill.usage) > bill.bound
            elif isinstance(ending, Rejected) and ending.status in model.unbilled_statuses:
                bill.ending = "free"
            return ending
        except trio.Cancelled:
            if bill.sent and bill.ceilings and not process.is_ending:
                self._world.fail(AFTER_LOSS, f"{bill.id} was cut off under a ceiling, not read to its end")
            raise
        finally:
            process.in_flight[model.endpoint] -= 1
            bill.ending = bill.ending or ("lost" if bill.sent else "free")
            written_off = model.write_off_lost and bill.bound != NO_BOUND
            process.audit.ended(bill, closes=closes or (bill.ending == "lost" and not written_off))

    async def _exchange(self, bill: Bill, request: Request, progress: Progress) -> Ending:
        world = self._world
        if world.injects("slow connection"):
            await world.pause(1, 3, 10, 30)
        await trio.lowlevel.checkpoint_if_cancelled()
        if world.injects("connection refused"):
            return NeverSent(Failure("connection_failed", "Refused.", transient=True))
        if world.injects("dispatch crash before sending"):
            raise self._world.fault()
        progress.sending()

        fate = world.random.choice(_FATES)
        fate = fate if any(world.draws(fate) for _ in _FATES) else ""
        self._charge(bill, request, fate)
        if world.injects("stall"):
            await world.pause(100, 200)
            fate = fate or world.random.choice(("", "timeout"))
        await world.pause(0, 1, 2, 2, 4, 4, 8)
        if fate in _FATES:
            world.faults[fate] += 1
        return self._answer(bill, fate, progress)

    def _charge(self, bill: Bill, request: Request, fate: str) -> None:
        """A token for each byte, which is the most that a tokeniser can count."""
        microusd = 0
        if fate not in ("rejection 429", "Retry-After of an hour"):
            cap = request.max_output_tokens
            output = self._world.random.choice((cap, cap, cap // 3, 20))
            if fate == "bill above the bound" or self.unbounded:
                output = 3 * cap
            bill.usage = Usage(
                _PREAMBLE_TOKENS + len(request.head) + sum(map(len, request.messages)), output_tokens=output
            )
            microusd = price_microusd(bill.usage)
        self._process.audit.first_byte(bill, microusd, within_bound=fate != "bill above the bound")

    def _answer(self, bill: Bill, fate: str, progress: Progress) -> Ending:
        if fate in _REJECTIONS:
            status, retry_after = _REJECTIONS[fate]
            return Rejected(status, Failure("provider_error", "Rejected.", True, retry_after))
        progress.answering(bill.id)
        progress.text("A reply.")
        reply = Reply("A reply.", _CALLS)
        match fate:
            case "stream cut" | "timeout":
                return Lost(Failure("timeout" if fate == "timeout" else "stream_cut", "No end came.", transient=True))
            case "reply without usage":
                return Metered(NO_USAGE, reply)
            case "dispatch crash after sending":
                raise self._world.fault()
            case "dispatch returns nonsense":
                return cast(Any, None)  # type: ignore[no-any-return]
        return Metered(bill.usage, reply, modifiers=("service_tier=rush",) if fate == "unpriced usage" else ())
