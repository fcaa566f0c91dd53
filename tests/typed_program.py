"""A user's program, for `mypy --strict`. Each `type: ignore` marks a mistake that must be caught."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, assert_type

from pydantic import BaseModel

from orchestrator import (
    Agent,
    ContextReport,
    Cost,
    EventStream,
    Finished,
    Item,
    Job,
    KnownCost,
    McpServer,
    Memory,
    Orchestrator,
    Outcome,
    Replay,
    Report,
    Result,
    Session,
    SessionInfo,
    Submission,
    TextDelta,
    Tier,
    Tool,
    ToolContext,
    Usage,
    Workspace,
    delegate,
    tool,
)
from orchestrator.server import Caller, Offer, Service, bearer_tokens
from orchestrator.testing import Call, offline

MODEL = "anthropic:claude-sonnet-4-5"


@dataclass
class Shop:
    name: str


@dataclass
class Bank:
    balance: int


@dataclass
class Risk:
    severe: bool


class Verdict(BaseModel):
    merge: bool


@tool
async def find_order(ctx: ToolContext[Shop], number: int) -> str:
    assert_type(ctx.deps, Shop)
    return f"{ctx.deps.name} {number}"


@tool(approval=lambda amount: amount > 100)
def give_refund(ctx: ToolContext[Shop], amount: int) -> None: ...


@tool(idempotent=True)
def read_balance(ctx: ToolContext[Bank]) -> int:
    return ctx.deps.balance


@tool
def add(a: int, b: int) -> int:
    return a + b


def undecorated(a: int) -> int:
    return a


plain = Agent(MODEL)
support = Agent(MODEL, tools=[find_order, give_refund], output=Risk)
mixed = Agent(MODEL, tools=[add, undecorated, find_order, delegate(), McpServer("shop")], sources=[Memory()])
banker = Agent(MODEL, tools=[read_balance], output=list[Verdict], workspace=Workspace(".", trust="untrusted"))
schema = Agent(MODEL, output={"type": "object"})

assert_type(find_order, Tool[Shop])
assert_type(give_refund, Tool[Shop])
assert_type(support, Agent[Shop, Risk])
assert_type(banker, Agent[Bank, list[Verdict]])
assert_type(mixed, Agent[Shop, Any])
Agent[Shop, Risk](MODEL, tools=[add, read_balance])  # type: ignore[list-item]


async def runs(orch: Orchestrator, shop: Shop, bank: Bank) -> None:
    session = await orch.start(support, max_usd="1.00")
    assert_type(session, Session[Shop, Risk])
    assert_type(await orch.resume(session.id, support), Session[Shop, Risk])
    assert_type(await session.run("?", deps=shop), Result[Risk])
    assert_type(await session.run("?", deps=shop, output=list[Verdict]), Result[list[Verdict]])
    assert_type(await session.run("?", deps=shop, output={"type": "object"}), Result[Any])
    await session.run("?", deps=bank)  # type: ignore[call-overload]
    await session.run("?", deps=bank, output=Verdict)  # type: ignore[call-overload]
    await session.run("?", deps=shop, trust="root")  # type: ignore[call-overload]

    assert_type(await (await orch.start(Agent(MODEL, tools=[add]))).run("?"), Result[Any])
    assert_type(await (await orch.start(schema)).run("?"), Result[Any])
    await (await orch.start(mixed)).run("?", deps=shop)
    await (await orch.start(mixed)).run("?", deps=bank)  # type: ignore[call-overload]


async def streams(session: Session[Shop, Risk], shop: Shop, bank: Bank) -> None:
    async with session.stream("?", deps=shop) as events:
        assert_type(events, EventStream[Risk])
        async for event in events:
            match event:
                case TextDelta():
                    assert_type(event.text, str)
                case Finished():
                    assert_type(event.result.outcome, Outcome)
        assert_type(await events.result(), Result[Risk])
    async with session.stream("?", deps=shop, output=Verdict) as verdicts:
        assert_type((await verdicts.result()).output, Verdict | None)
    session.stream("?", deps=bank)  # type: ignore[call-overload]


async def forks(session: Session[Shop, Risk], shop: Shop, bank: Bank) -> None:
    assert_type(await session.fork(max_usd=1), Session[Shop, Risk])
    assert_type(await session.fork(agent=banker), Session[Bank, list[Verdict]])
    assert_type(await session.spawn(agent=banker), Session[Bank, list[Verdict]])
    assert_type(await session.fan_out(["?"], deps=shop), list[Result[Risk]])
    assert_type(await session.fan_out(["?"], deps=shop, output=Verdict), list[Result[Verdict]])
    assert_type(await session.fan_out(["?"], agent=banker, deps=bank), list[Result[list[Verdict]]])
    assert_type(await session.fan_out(["?"], agent=banker, deps=bank, output=Risk), list[Result[Risk]])
    assert_type(await session.fan_out(["?"], agent=banker, deps=bank, output={}), list[Result[Any]])
    await session.fan_out(["?"], deps=bank)  # type: ignore[call-overload]
    await session.fan_out(["?"], deps=bank, output=Verdict)  # type: ignore[call-overload]
    await session.fan_out(["?"], deps=bank, output={})  # type: ignore[call-overload]
    await session.fan_out(["?"], agent=banker, deps=shop)  # type: ignore[misc]
    await session.fan_out(["?"], agent=banker, deps=shop, output=Risk)  # type: ignore[misc]


async def what_comes_back(orch: Orchestrator, session: Session[Shop, Risk], result: Result[Risk]) -> None:
    assert_type(result.usage, Usage)
    assert_type(result.tier, Tier)
    assert_type(result.cost_usd, Decimal | None)
    assert_type(cost := await session.cost(), Cost)
    if isinstance(cost, KnownCost):
        assert_type(cost.usd, Decimal)
    assert_type(await session.context(), ContextReport)
    assert_type(await session.children(), list[SessionInfo])
    assert_type(await orch.replay(session.id), Replay)
    assert_type(await orch.report(session.id), Report)
    assert_type(submitted := await orch.jobs.submit(support, items={"a": "?"}, max_usd=5), Submission)
    assert_type(await orch.jobs.get(submitted.job_id), Job)
    async for item in orch.jobs.results(submitted.job_id):
        assert_type(item, Item)


async def under_test(shop: Shop) -> None:
    async with offline([Call("find_order", number=7), "Shipped."]) as orch:
        assert_type(await (await orch.start(support)).run("?", deps=shop), Result[Risk])
        assert_type(orch.provider.invoice_usd, Decimal)


Service({"support": Offer(support), "plain": plain}, authenticate=bearer_tokens({"token": Caller("acme")}))
