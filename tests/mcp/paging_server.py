"""A server of the older, handshake kind that lists one tool a page: those named in its arguments, or without end."""

import json
import sys

names = sys.argv[1:]
print("Starting up, on the wrong stream", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    parameters = request.get("params") or {}
    if request["method"] == "initialize":
        info = {"name": "paging", "version": "1"}
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    elif request["method"] == "tools/list":
        page = int(parameters.get("cursor") or 0)
        reply = {"result": {"tools": [{"name": names[page] if names else "again", "inputSchema": {"type": "object"}}]}}
        reply["result"]["nextCursor"] = "" if page + 1 == len(names) else str(page + 1)
    elif request["method"] == "tools/call":
        reply = {"result": {"content": [{"type": "text", "text": parameters["name"]}]}}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
