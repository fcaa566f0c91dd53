"""Making a session, or finding the one that a key already names."""

import secrets
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

import orjson

from actors.budget.messages import AccountReport
from actors.errors import UnverifiedRecord, UsageError
from actors.money import Dollars, parse_usd
from orchestrator.agent import Agent
from orchestrator.models import EXAMPLE
from orchestrator.record import sessions
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.running.engine import Engine

MAX_KEY_CHARACTERS = 512


@dataclass(frozen=True, slots=True)
class Place:
    """Where a new session goes. With no `tree` it starts one. `account` is what it is charged under."""

    tree: str | None = None
    account: str | None = None
    parent: str | None = None
    base: str | None = None
    base_length: int = 0


def optional_usd(amount: Dollars | None, name: str = "max_usd") -> int | None:
    return None if amount is None else parse_usd(amount, name)


def check_key(key: object) -> None:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_CHARACTERS and key.isprintable()):
        raise UsageError(f"A key must be a string of 1 to {MAX_KEY_CHARACTERS} printable characters.")


def new_id(prefix: str, scope: str | None, key: str | None) -> str:
    """A key always gives the same id, so two processes that race to use it meet at one account."""
    if key is None:
        return prefix + secrets.token_hex(8)
    check_key(key)
    return prefix + sha256(orjson.dumps((scope, key))).hexdigest()[:32]


def check_agent(agent: object) -> None:
    if not isinstance(agent, Agent):
        raise UsageError(f"Expected an Agent, such as Agent('{EXAMPLE}'). Got {type(agent).__name__}.")


async def open_session(
    engine: Engine, agent: Agent[Any, Any], place: Place, max_microusd: int | None, key: str | None
) -> tuple[SessionRow, AccountReport]:
    check_agent(agent)
    session_id = new_id("s_", place.account, key)
    seal, recipe = engine.sealed_recipe(agent)
    row = SessionRow(
        session_id,
        place.tree or session_id,
        place.parent,
        key,
        engine.creation_time_us(),
        place.base,
        place.base_length,
        label(agent),
        seal,
    )

    def create(sql: Sql) -> None:
        sessions.create(sql, row)
        sessions.save_recipe(sql, seal, recipe)

    try:
        report = await engine.budget.open_account(
            row.tree, row.id, parent=place.account, max_microusd=max_microusd, work=create
        )
    except UnverifiedRecord as error:
        raise UnverifiedRecord(
            f"The record of {row.tree} can't be verified: {error}. Check the HMAC key, or restore the record."
        ) from None
    if not report.created:
        row = await engine.adapters.record.read(partial(sessions.find, session_id=row.id))
        await record_agent(engine, row, agent)
    return row, report


async def record_agent(engine: Engine, row: SessionRow, agent: Agent[Any, Any]) -> None:
    """An agent that has changed, as in a deploy, applies from the next request. History and ceiling stay."""
    seal, recipe = engine.sealed_recipe(agent)

    def update(sql: Sql) -> None:
        sessions.save_recipe(sql, seal, recipe)
        sessions.set_agent(sql, row.id, label(agent), seal)

    if (row.agent, row.recipe) != (label(agent), seal):
        await engine.adapters.record.transact(update)


def label(agent: Agent[Any, Any]) -> str:
    return "".join(character for character in (agent.name or agent.model)[:200] if character.isprintable())
