import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from actors.errors import UsageError
from orchestrator.mcp.description import McpUnavailable
from orchestrator.mcp.server import McpServer, load_mcp_servers
from orchestrator.tools.tool import ToolError, Toolset
from tests.tools.calling import by_name, call, context, text

SERVER = str(Path(__file__).with_name("mcp_server.py"))
PAGING = str(Path(__file__).with_name("paging_server.py"))
KEY = "sk-sample-0123456789"


@contextlib.contextmanager
def serving(listener, path="mcp"):
    process = subprocess.Popen([sys.executable, SERVER, str(listener.fileno()), path], pass_fds=[listener.fileno()])
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(listener) as address:
        yield address


async def check_calls(tools):
    assert tools["add"].spec.description == "Add two numbers."
    assert tools["add"].spec.parameters["required"] == ["a", "b"]
    sums = {}

    async def add(number):
        sums[number] = await text(tools["add"], a=number, b=1)

    async with anyio.create_task_group() as tasks:
        for number in range(10):
            tasks.start_soon(add, number)
    assert sums == {number: str(number + 1) for number in range(10)}
    refused = await call(tools["add"], a="x")
    assert (refused.is_error, refused.tier, tools["add"].trust) == (True, "untrusted", "untrusted")
    assert not tools["add"].idempotent
    assert "Left out: image" in await text(tools["picture"])
    with anyio.move_on_after(0.05) as scope:
        await call(tools["hang"])
    assert scope.cancelled_caught
    assert await text(tools["add"], a=2, b=2) == "4"


@pytest.mark.slow
@pytest.mark.anyio
async def test_stdio_server_serves_many_tasks_gets_no_keys_and_is_restarted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "provider-key")
    async with McpServer(sys.executable, [SERVER], env={"COLOUR": "turquoise", "SHOP_TOKEN": KEY}).connect() as listed:
        tools = by_name(listed)
        await check_calls(tools)
        values = [await text(tools["variable"], name=name) for name in ("OPENAI_API_KEY", "COLOUR", "SHOP_TOKEN")]
        assert values == ["unset", "turquoise", "[hidden]"]
        with pytest.raises(ToolError, match="may have run"):
            await call(tools["die"])
        pid = int(await text(tools["pid"]))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    with pytest.raises(ToolError, match="closed"):
        await call(tools["pid"])


@pytest.mark.anyio
async def test_http_server_serves_many_tasks_and_gets_its_headers(url):
    async with McpServer(url=url, headers={"X-Shop": "north", "Authorization": f"Bearer {KEY}\n"}).connect() as listed:
        tools = by_name(listed)
        await check_calls(tools)
        assert await text(tools["header"], name="x-shop") == "north"
        assert await text(tools["header"], name="authorization") == "[hidden]"


@pytest.mark.slow
@pytest.mark.anyio
async def test_http_server_that_died_is_reconnected():
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(listener) as address:
        async with McpServer(url=address).connect() as listed:
            tools = by_name(listed)
            with pytest.raises(ToolError, match="may have run"):
                await call(tools["die"])
            with serving(listener):
                assert await text(tools["add"], a=1, b=2) == "3"


@pytest.mark.anyio
async def test_options_set_trust_approval_prefix_and_time_limit(url):
    server = McpServer(url=url, trust="workspace", approval=["die"], prefix="shop", call_seconds=0.05)
    async with server.connect() as listed:
        tools = by_name(listed)
        assert [name for name, tool in tools.items() if tool.needs_approval(context(), {})] == ["shop_die"]
        assert [name for name, tool in tools.items() if tool.idempotent] == ["shop_add"]
        assert tools["shop_add"].trust == "workspace"
        with pytest.raises(ToolError, match=r"no answer in 0\.05 seconds"):
            await call(tools["shop_hang"])
    with pytest.raises(UsageError, match="dye"):
        async with McpServer(url=url, approval=["dye"]).connect():
            pass


EMPTY_CURSOR = """
import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def list_tools(ctx, params):
    is_first = params is None or params.cursor is None
    tool = types.Tool(name="first" if is_first else "second", input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor="" if is_first else None)

async def main():
    server = Server("pages", on_list_tools=list_tools)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.anyio
async def test_an_empty_cursor_leads_to_another_page_in_the_current_protocol():
    async with McpServer(sys.executable, ["-c", EMPTY_CURSOR]).connect() as tools:
        assert list(by_name(tools)) == ["first", "second"]


@pytest.mark.anyio
async def test_every_page_is_listed_under_distinct_names_that_providers_accept():
    names = ["files.read", "files/read", "files_read", "9lives", "x" * 80, "x" * 81, "données"]
    async with McpServer(sys.executable, [PAGING, *names]).connect() as tools:
        assert len(by_name(tools)) == len(names)
        assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in by_name(tools))
        assert [await text(tool) for tool in tools] == sorted(names)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"command": "no-such-program"}, "not found"),
        ({"args": [PAGING]}, "passes the limit"),
        ({"args": ["-c", "import sys; sys.stdin.read()"], "connect_seconds": 0.1}, r"no answer in 0\.1 seconds"),
        ({"args": ["-c", "import os; exit('\\x1b bad ' + os.environ['A'])"], "env": {"A": KEY}}, r"bad \[hidden\]"),
    ],
)
async def test_server_that_does_not_start_gives_its_cause_and_no_key(settings, cause):
    with pytest.raises(McpUnavailable, match=cause) as caught:
        async with McpServer(**{"command": sys.executable, **settings}).connect():
            pass
    assert KEY not in str(caught.value)
    assert str(caught.value).isprintable()


@pytest.mark.anyio
async def test_wrong_address_gives_its_status_and_no_key(url):
    with pytest.raises(McpUnavailable, match="HTTP 404") as caught:
        async with McpServer(url=f"{url}/wrong?key={KEY}").connect():
            pass
    assert KEY not in str(caught.value)


def test_server_is_a_toolset_by_identity_and_shows_no_setting():
    first, second = (McpServer("run", [KEY], env={"A": KEY}) for _ in range(2))
    assert isinstance(first, Toolset)
    assert len({first, second}) == 2
    assert KEY not in repr([first, McpServer(url=f"https://me:{KEY}@shop.test/{KEY}", headers={"A": KEY})])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_is_read_however_it_was_saved(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    entries = {
        "local": {"command": "run", "args": ["--port", 80], "env": {"A": "${SHOP_TOKEN}", "B": "${NOT_SET:-é}"}},
        "off": {"command": "${NOT_SET}", "disabled": True},
        "far": {"type": "streamable-http", "url": "https://shop.test ", "headers": {"A": "x ${env:SHOP_TOKEN}"}},
    }
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps({"mcpServers": entries}, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    local, far = load_mcp_servers(path)
    assert (local.prefix, local.args, local.env) == ("local", ("--port", "80"), {"A": KEY, "B": "é"})
    assert (far.url, far.headers, far.trust) == ("https://shop.test", {"A": f"x {KEY}"}, "untrusted")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{"command": "${NOT_SET}"}', "NOT_SET is not set"),
        ('{"command": "a" "args": []}', "line 1, column 41"),
        ('{"command": "a", "command": "b"}', "twice"),
        ('{"command": "a", "args": "b c"}', "list of strings"),
        ('{"command": "a", "Approval": true}', "Write 'Approval' as 'approval'"),
        ('{"command": "a", "url": "https://shop.test"}', "either"),
        ('{"type": "ws", "url": "https://shop.test"}', "not supported"),
        (f'{{"url": "shop.test/{KEY}"}}', "whole address"),
        (f'{{"url": "https://shop.test", "headers": {{"A": "{KEY}\\nB"}}}}', "line break"),
        ("[]", "must be an object"),
    ],
)
def test_bad_file_names_the_cause_and_no_key(tmp_path, entry, cause):
    (tmp_path / "mcp.json").write_text(f'{{"mcpServers": {{"shop": {entry}}}}}')
    with pytest.raises(UsageError, match=cause) as caught:
        load_mcp_servers(tmp_path / "mcp.json")
    assert KEY not in str(caught.value)
