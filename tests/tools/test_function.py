from __future__ import annotations

import functools
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import anyio
import pytest
from pydantic import BaseModel, Field

from actors.errors import UsageError
from orchestrator.tools.function import tool
from orchestrator.tools.tool import ToolContext, ToolError, ToolOutput
from tests.tools.calling import call, context, text

if TYPE_CHECKING:
    from collections import Counter


@dataclass
class Line:
    item: str
    due: date


@tool(approval=lambda amount: amount > 100)
def refund(amount: float, count: Annotated[int, Field(ge=1)] = 1, note: str = Field("none", description="Why")):
    """Give money back."""
    return f"{amount} {count} {note}"


def test_signature_and_docstring_become_the_spec():
    assert (refund.spec.name, refund.spec.description) == ("refund", "Give money back.")
    assert refund.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["amount"],
        "properties": {
            "amount": {"type": "number"},
            "count": {"type": "integer", "minimum": 1, "default": 1},
            "note": {"type": "string", "description": "Why", "default": "none"},
        },
    }
    assert refund.parse('{"amount": "2"}') == {"amount": 2.0, "count": 1, "note": "none"}


def test_all_argument_errors_are_listed():
    with pytest.raises(ToolError) as caught:
        refund.parse('{"count": 0, "colour": 1}')
    assert [line.split(":")[0] for line in str(caught.value).splitlines()[1:]] == ["- amount", "- count", "- colour"]


@pytest.mark.parametrize(
    "arguments", ['{"amount": ', "[1]", '{"amount": NaN}', '{"amount": "nan"}', '{"amount": "\ud800"}', "[" * 5000]
)
def test_malformed_arguments_are_a_tool_error(arguments):
    with pytest.raises(ToolError):
        refund.parse(arguments)


@pytest.mark.parametrize("arguments", ["", " \n", "null", "{}"])
def test_no_text_means_no_arguments(arguments):
    assert tool(lambda: None, name="ping").parse(arguments) == {}


@pytest.mark.anyio
async def test_context_local_types_and_awkward_names_reach_the_function():
    class Customer(BaseModel):
        name: str

    @tool(name="order")
    async def place(ctx: ToolContext[Counter], line: Line, /, schema: Customer, _x: int, *, model_config: str):
        return [ctx.deps, line.due.year, schema.name, _x, model_config]

    given = {"line": {"item": "tea", "due": "2030-01-02"}, "schema": {"name": "A"}, "_x": 1, "model_config": "m"}
    assert await text(place, context(deps="shop"), **given) == '["shop",2030,"A",1,"m"]'


@pytest.mark.anyio
async def test_arguments_bound_by_the_program_are_hidden_from_the_model():
    def fetch(page: int, token: str):
        return f"{page} {token}"

    bound = tool(functools.partial(fetch, token="secret"))
    assert list(bound.spec.parameters["properties"]) == ["page"]
    assert await text(bound, page=1) == "1 secret"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, ToolOutput("Done.")),
        ("a\ud800", ToolOutput("a\ufffd")),
        (ToolOutput("a", pinned=True), ToolOutput("a", pinned=True)),
        ({1: 2**70}, ToolOutput('{"1":1180591620717411303424}')),
        ([Decimal("1.10"), Line("é", date(2030, 1, 2))], ToolOutput('[1.10,{"item":"é","due":"2030-01-02"}]')),
    ],
)
async def test_return_value_becomes_text(value, expected):
    assert await call(tool(lambda: value, name="give")) == expected


@pytest.mark.anyio
async def test_other_exceptions_propagate():
    with pytest.raises(ZeroDivisionError):
        await call(tool(lambda: 1 / 0, name="divide"))


@pytest.mark.anyio
async def test_blocked_sync_tools_leave_the_default_pool_free_and_cancel_at_once():
    started, release = threading.Semaphore(0), threading.Event()

    @tool
    def block():
        started.release()
        release.wait()

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(call, block)
            for _ in range(50):
                assert await anyio.to_thread.run_sync(started.acquire, True, 30)
            tasks.cancel_scope.cancel()
    finally:
        release.set()


def test_predicate_gets_only_what_it_names():
    assert [refund.needs_approval(context(), refund.parse(f'{{"amount": {n}}}')) for n in (100, 101)] == [False, True]
    wary = tool(lambda: None, name="wary", approval=lambda ctx: ctx.tier == "untrusted")
    assert [wary.needs_approval(context(tier=tier), {}) for tier in ("workspace", "untrusted")] == [False, True]


def untyped(a): ...
def variadic(*a: int): ...
def unresolved(a: Counter): ...
def opaque(a: threading.Event): ...
def late(a: int, ctx: ToolContext): ...
def plain(a: int): ...
async def undecided(a): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (untyped, {}, "has no type"),
        (variadic, {}, "any number"),
        (unresolved, {}, "can't be resolved"),
        (opaque, {}, "can't write as JSON"),
        (late, {}, "only the first"),
        (generator, {}, "generator"),
        (lambda: 1, {}, "can't name a tool"),
        ("name", {}, "takes a function"),
        (refund, {}, "already a tool"),
        (plain, {"name": "two words"}, "can't name a tool"),
        (plain, {"trust": "high"}, "trust must be"),
        (plain, {"approval": lambda b: b}, "takes b"),
        (plain, {"approval": undecided}, "not async"),
    ],
)
def test_unusable_function_is_refused_with_the_cause(function, options, cause):
    with pytest.raises(UsageError, match=cause):
        tool(function, **options)


@pytest.mark.slow
def test_importing_loads_no_slow_library():
    program = (
        "import sys, orchestrator.running.output, orchestrator.workspace.workspace, orchestrator.mcp.server;"
        "print({'pydantic', 'mcp', 'jsonschema', 'pathspec'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
