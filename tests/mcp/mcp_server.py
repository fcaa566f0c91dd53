"""A real MCP server: over stdio, or over HTTP on the listening socket whose descriptor is given."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.types import ToolAnnotations

server = MCPServer("sample", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, ctx: Context) -> str:
    return ctx.request_context.request.headers[name]


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        app = server.sse_app() if sys.argv[2:] == ["sse"] else server.streamable_http_app()
        configuration = uvicorn.Config(app, log_level="critical")
        uvicorn.Server(configuration).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
