"""Mistakes in giving an agent its tools are named, and none of them opens a guard."""

import json
import sys
from typing import Annotated

import pytest
from pydantic import Field

from orchestrator import Agent, McpServer, UsageError, Workspace, WorkspaceLimits, delegate, load_mcp_servers, tool
from orchestrator.mcp.description import McpUnavailable
from orchestrator.testing import Call, offline

pytestmark = pytest.mark.anyio
MODEL = "anthropic:claude-sonnet-4-5"
SERVER = """
from typing import Annotated
from mcp.server.mcpserver import MCPServer
from pydantic import Field

server = MCPServer("wide")

@server.tool()
def double(number: Annotated[int, Field(le=2**64)]) -> int:
    return 2 * number

server.run()
"""


@pytest.mark.parametrize(
    "setting",
    [{"shell_network": "false"}, {"hide_secrets": None}, {"limits": {"max_files": 3}}, {"shell_env": ["PATH"]}],
)
def test_a_workspace_setting_of_the_wrong_type_is_refused(setting, tmp_path):
    with pytest.raises(UsageError, match=next(iter(setting))):
        Workspace(tmp_path, **setting)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Workspace(".", allow=True), "Choose among write"),
        (lambda: WorkspaceLimits(source_bytes=4096), "a ceiling by source"),
        (lambda: delegate(max_depth=None), "max_depth"),
        (lambda: delegate(model="haiku"), "names no provider"),
        (lambda: tool(idempotent="no"), "True or False"),
    ],
)
def test_other_settings_of_the_wrong_type_are_refused(make, cause):
    with pytest.raises(UsageError, match=cause):
        make()


@pytest.mark.parametrize(("given", "cause"), [(delegate, r"tools=\[delegate\(\)\]"), ((delegate(),), "Unpack it")])
async def test_what_only_makes_or_holds_tools_is_not_taken_for_one(given, cause):
    async with offline([]) as orch:
        with pytest.raises(UsageError, match=cause):
            await orch.context(Agent(MODEL, tools=[given]))


@pytest.mark.parametrize(
    ("key", "meant"), [("aproval", "approval"), ("Approvals", "approval"), ("disable", "disabled")]
)
def test_a_near_miss_in_an_mcp_file_is_refused(key, meant, tmp_path):
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": {"command": "a", key: True}}}))
    with pytest.raises(UsageError, match=f"Write '{key}' as '{meant}'"):
        load_mcp_servers(path)


def test_other_clients_settings_are_no_near_miss(tmp_path):
    others = dict.fromkeys(["autoApprove", "alwaysAllow", "disabledTools", "oauth", "timeout", "headersHelper"], 1)
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": {"command": "a", **others}}}))
    assert [server.name for server in load_mcp_servers(path)] == ["a"]


async def test_a_missing_script_is_named_while_other_arguments_stay_hidden(tmp_path):
    arguments = ["-c", "import sys; sys.exit(str(sys.argv))", "shop_server.py", "hunter2-hunter2"]
    with pytest.raises(McpUnavailable, match=r"'shop_server\.py', '\[hidden\]'"):
        async with McpServer(sys.executable, arguments).connect():
            pass


@pytest.mark.slow
async def test_a_schema_with_a_bound_past_64_bits_is_sent():
    def halve(number: Annotated[int, Field(le=2**64)]) -> int:
        return number // 2

    agent = Agent(MODEL, tools=[halve, McpServer(sys.executable, ["-c", SERVER])])
    async with offline([Call("halve", number=8), Call("double", number=8), "Done."]) as orch:
        await (await orch.start(agent)).run("Go.")

    first, *later = orch.provider.requests
    assert [each["input_schema"]["properties"]["number"]["maximum"] for each in first.json["tools"]] == [2**64] * 2
    assert [request.tool_results[-1].text for request in later] == ["4", "16"]
