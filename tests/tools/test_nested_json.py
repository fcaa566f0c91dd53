"""Arguments that a model writes as JSON text inside its JSON."""

import json
from dataclasses import dataclass
from typing import Any

import pytest

from orchestrator import Agent, delegate, tool
from orchestrator.providers.models import EXAMPLE
from orchestrator.testing import Call, Say, offline

pytestmark = pytest.mark.anyio


@dataclass
class Line:
    sku: str
    parts: list["Line"] | None = None


@tool
def order(lines: list[Line] = (), note: str = "", extra: Any = None, either: str | list[int] = "", id: int = 0) -> str:
    """Order."""
    return repr([each for each in (lines, note, extra, either, id) if each])


NESTED = [Line("[1]", [Line("b")])]


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ({"lines": '[{"sku": "[1]", "parts": [{"sku": "b"}]}]'}, [NESTED]),
        ({"lines": ['\n{"sku": "[1]", "parts": "[{\\"sku\\": \\"b\\"}]"}']}, [NESTED]),
        (json.dumps({"lines": [{"sku": "a"}]}), [[Line("a")]]),
        ({"lines": "[]", "id": 2**70 + 1}, [2**70 + 1]),
        ({"lines": "[]", "note": '{"a": 1}', "extra": "[1]", "either": "[2]"}, ['{"a": 1}', "[1]", "[2]"]),
    ],
)
async def test_json_text_is_read_only_where_the_tool_takes_no_text(arguments, given):
    async with offline([Call.raw("order", json.dumps(arguments)), "Done."]) as orch:
        await (await orch.start(Agent("llamacpp:local", tools=[order]))).run("Order.")
    assert orch.provider.requests[1].tool_results[0].text == repr(given)


async def test_an_approval_shows_what_the_tool_will_get():
    agent = Agent(EXAMPLE, tools=[tool(order.function, approval=lambda lines: len(lines) > 0)])
    async with offline([Call("order", lines='[{"sku": "a"}]')]) as orch:
        [approval] = (await (await orch.start(agent)).run("Order.")).approvals
    assert json.loads(approval.arguments) == {"lines": [{"sku": "a"}]}


async def test_text_that_is_not_json_is_an_error_and_quoted_tasks_count_towards_the_width():
    calls = [Call("order", lines="[oops"), *[Call("delegate", tasks='[{"prompt": "a"}]')] * 2]
    async with offline([Say(calls=calls), "A", "Done."]) as orch:
        await (await orch.start(Agent(EXAMPLE, tools=[order, delegate(max_width=1)]))).run("Order.")
    assert [each.is_error for each in orch.provider.requests[-1].tool_results] == [True, False, True]
