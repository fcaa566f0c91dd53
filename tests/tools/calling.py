"""Calling a tool as the agent loop does."""

import json

from orchestrator.tools.tool import ToolContext


def context(**fields):
    return ToolContext(**{"deps": None, "session": None, "call_id": "call", **fields})


async def call(tool, ctx=None, /, **arguments):
    return await tool.run(ctx or context(), tool.parse(json.dumps(arguments)))


async def text(tool, ctx=None, /, **arguments):
    return (await call(tool, ctx, **arguments)).text


def by_name(tools):
    return {each.spec.name: each for each in tools}
