"""What a call to an MCP server costs through our tool, beside the `mcp` library's own client."""

import json
import sys
import time
from statistics import median

from mcp import Client, StdioServerParameters, stdio_client

from benchmarks.interfaces import Reading
from orchestrator import McpServer
from orchestrator.tools.tool import ToolContext

SERVER = """
from mcp.server import MCPServer

server = MCPServer("rows", log_level="CRITICAL")

@server.tool()
def text(rows: int) -> str:
    return "An order, its total and its date.\\n" * rows

@server.tool()
def table(rows: int) -> dict[str, list[dict[str, int | str]]]:
    return {"rows": [{"id": number, "name": "An order"} for number in range(rows)]}

server.run()
"""
CALLS = {"one line": ("text", 1, 100), "1 MB of text": ("text", 30_000, 5), "10,000 rows of data": ("table", 10_000, 5)}


def readings(launcher):
    for name, costs in launcher.measure("interfaces.mcp_calls:calls").items():
        yield Reading(f"An MCP call that gives {name} / the library's client", "ms", *costs)


async def calls():
    """The two take turns, each with a server of its own over stdio. The servers' CPU is left out."""
    theirs = stdio_client(StdioServerParameters(command=sys.executable, args=["-c", SERVER]))
    ours = McpServer(command=sys.executable, args=["-c", SERVER]).connect()
    async with Client(theirs, validate_tool_results=False) as client, ours as tools:
        by_name, found = {tool.spec.name: tool for tool in tools}, {}
        for name, (called, rows, repeats) in CALLS.items():
            tool, costs = by_name[called], []
            for _ in range(repeats):
                began = time.process_time()
                output = await tool.run(ToolContext(None, None, "call"), tool.parse(json.dumps({"rows": rows})))
                between = time.process_time()
                result = await client.call_tool(called, {"rows": rows})
                costs.append((between - began, time.process_time() - between))
                assert output.text.count("An order") == result.content[0].text.count("An order") == rows
            found[name] = [1000 * median(each) for each in zip(*costs, strict=True)]
    return found
