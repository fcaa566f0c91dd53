"""Giving a job's stored outputs their type again. The program hands the types over: none is imported."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from actors.errors import UnverifiedRecord, UsageError
from orchestrator.agent import Agent
from orchestrator.jobs.job import Item
from orchestrator.jobs.spec import read_spec
from orchestrator.record.jobs.results import stored_output
from orchestrator.result import Result
from orchestrator.running.adapters import Adapters
from orchestrator.running.output import InvalidOutput, OutputType, output_type

_MAX_KNOWN = 10_000


class KnownOutputs:
    """The output types of the agents that one orchestrator has submitted, or has been given to work with."""

    def __init__(self) -> None:
        self._by_job: dict[str, object] = {}
        self._by_name: dict[str, object] = {}

    def submitted(self, job_id: str, agent_name: str | None, agent: Agent[Any, Any]) -> None:
        if agent_name is not None or agent.output is not None or job_id in self._by_job:
            _remember(self._by_job, job_id, agent.output)
        if agent_name is not None:
            self.named({agent_name: agent})

    def named(self, agents: Mapping[str, Agent[Any, Any]]) -> None:
        for name, agent in agents.items():
            _remember(self._by_name, name, agent.output)

    async def of(self, adapters: Adapters, job_id: str, asked: Any) -> OutputType[Any] | None:
        """The type that was `asked` for, or else the job's if it is known. None leaves outputs as JSON data."""
        if asked is not None:
            return None if asked is object or asked is Any else output_type(asked)
        kind: Any = self._by_job.get(job_id)
        if job_id not in self._by_job and any(each is not None for each in self._by_name.values()):
            with suppress(UnverifiedRecord):
                kind = self._by_name.get((await read_spec(adapters, job_id)).agent_name or "")
        return None if kind is None or isinstance(kind, Mapping) else output_type(kind)


def _remember(known: dict[str, object], name: str, kind: object) -> None:
    known.pop(name, None)
    known[name] = kind
    if len(known) > _MAX_KNOWN:
        del known[next(iter(known))]


def typed(item: Item, kind: OutputType[Any] | None, *, is_asked: bool) -> Item:
    """Rebuild an item's output as `kind`. The agent's type may have changed, so only one that `is_asked` for must
    fit."""
    if kind is None or item.result is None or item.result.output is None:
        return item
    try:
        return replace(item, result=replace(item.result, output=_rebuilt(item.result, kind)))
    except InvalidOutput as error:
        if not is_asked:
            return item
        raise UsageError(
            f"The output of item {item.key!r} is not of this type. Give output= the type that it ran with, or "
            f"output=object for plain JSON data. {error}"
        ) from None


def _rebuilt(result: Result[Any], kind: OutputType[Any]) -> object:
    """The value that the run had, which neither the answer nor the stored output always gives.

    A type may not read what it writes: it may have aliases, secrets, or a validator that converts. And the answer
    lacks what a default or a hook added. So the answer is read again, with the stored fields that it doesn't give.
    """
    stored = result.output
    try:
        answered = kind.parse(result.text)
        given = stored_output(answered)
    except (InvalidOutput, TypeError):
        return kind.parse(orjson.dumps(stored).decode())
    if given == stored:
        return answered
    with suppress(InvalidOutput):
        if isinstance(given, dict) and isinstance(stored, dict) and given.keys() == stored.keys():
            changed = {name: value for name, value in stored.items() if value != given[name]}
            return kind.parse(json.dumps(output_type(dict[str, Any]).parse(result.text) | changed))
    with suppress(InvalidOutput):
        return kind.parse(orjson.dumps(stored).decode())
    return answered
