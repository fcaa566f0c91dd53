"""An MCP server whose `grow` adds a tool, and whose `echo` gives the result that it is given.

With the argument `old`, it speaks the handshake protocol by hand. Otherwise the library speaks the current one.
"""

import json
import sys


def serve_old():
    names = ["echo", "grow"]
    for line in sys.stdin:
        request = json.loads(line)
        parameters = request.get("params") or {}
        if request["method"] == "initialize":
            info, can = {"name": "changing", "version": "1"}, {"tools": {"listChanged": True}}
            reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": can, "serverInfo": info}}
        elif request["method"] == "tools/list":
            reply = {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}}
        elif request["method"] != "tools/call":
            reply = {"error": {"code": -32601, "message": "Method not found"}}
        elif parameters["name"] == "grow":
            names.append(parameters["arguments"]["name"])
            print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}), flush=True)
            reply = {"result": {"content": []}}
        else:
            reply = {"result": {"content": [], **parameters["arguments"]}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


def serve_current():
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Context

    server = MCPServer("changing", log_level="CRITICAL")

    @server.tool()
    async def grow(name: str, ctx: Context) -> None:
        server.add_tool(lambda: "Grown.", name=name)
        await ctx.notify_tools_changed()

    server.run()


serve_old() if sys.argv[1:] == ["old"] else serve_current()
