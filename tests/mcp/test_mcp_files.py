"""The files that other MCP clients read."""

import json
import sys
from pathlib import Path

import pytest

from orchestrator import UsageError, load_mcp_servers
from tests.mcp.test_mcp import KEY, SERVER
from tests.tools.calling import by_name

COMMENTED = """// The team's servers.
{
  "servers": {
    /* "old": {"command": "gone"}, */
    "docs": {"url": "https://docs.test/mcp", "headers": {"A": "/* kept */,]"},}, // Read-only.
  },
}
"""


def load(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return load_mcp_servers(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_and_trailing_commas_are_passed_over(tmp_path, encoding):
    (path := tmp_path / "mcp.json").write_text(COMMENTED, encoding, newline="\r\n")
    [docs] = load_mcp_servers(path)
    assert (docs.url, docs.headers) == ("https://docs.test/mcp", {"A": "/* kept */,]"})


@pytest.mark.parametrize(
    ("mistake", "cause"), [(f'"A": "{KEY}" "B": ""', "line 5, column"), (f'"A": "{KEY}", "A": ""', "'A' twice")]
)
def test_a_mistake_in_a_commented_file_is_named_with_no_value(tmp_path, mistake, cause):
    (path := tmp_path / "mcp.json").write_text(COMMENTED.replace('"A": "/* kept */,]"', mistake))
    with pytest.raises(UsageError, match=cause) as caught:
        load_mcp_servers(path)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (f"A=1\n\n\nTOKEN: {KEY}\n".encode(), "at line 4"),
        (f'A=1\r\nTOKEN="{KEY}\r\n'.encode(), "at line 2"),
        (f"set TOKEN={KEY}".encode(), "at line 1"),
        (f"TOKEN={KEY}".encode("utf-16-le"), "at line 1"),
        (f"TOKEN={KEY}".encode("utf-16"), "not UTF-8"),
        (b"\n" * (2**20 + 1), "over the limit"),
    ],
    ids=["colon", "open quote", "batch file", "UTF-16 unmarked", "UTF-16", "large"],
)
def test_an_env_file_is_refused_rather_than_read_in_part(tmp_path, content, told):
    (tmp_path / ".env").write_bytes(content)
    with pytest.raises(UsageError, match=told) as raised:
        load(tmp_path / ".mcp.json", {"mcpServers": {"shop": {"command": "run", "envFile": ".env"}}})
    assert KEY not in str(raised.value)


def test_an_editors_variables_inputs_and_env_file_are_filled_in(tmp_path, monkeypatch):
    entry = {
        "type": "stdio",
        "command": "${userHome}${/}run",
        "args": ["${workspaceFolder}", "${workspaceFolderBasename}", "${input:region}"],
        "env": {"TOKEN": "${input:shop-token}", "UNSET": None, "PORT": 80},
        "envFile": "${workspaceFolder}/.env",
    }
    document = {"inputs": [{"id": "region", "default": "north"}, {"id": "shop-token"}], "servers": {"shop": entry}}
    path = tmp_path / ".vscode" / "mcp.json"
    with pytest.raises(UsageError, match="Set the environment variable SHOP_TOKEN"):
        load(path, document)
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    with pytest.raises(UsageError, match="Can't read its envFile"):
        load(path, document)
    (tmp_path / ".env").write_text('# Local.\nexport PORT=1\nNAME="a ${HOME}"\n', "utf-8-sig", newline="\r\n")
    [shop] = load(path, document)
    assert (shop.command, shop.args) == (str(Path.home() / "run"), (str(tmp_path), tmp_path.name, "north"))
    assert shop.env == {"TOKEN": KEY, "PORT": "80", "NAME": "a ${HOME}"}
    assert shop.config_files == (str(path), str(tmp_path / ".env"))


def test_the_workspace_of_a_users_own_file_is_never_their_whole_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.chdir(tmp_path)
    entry = {"command": "files", "args": ["${workspaceFolder}"]}
    assert load(tmp_path / "me" / ".cursor" / "mcp.json", {"mcpServers": {"a": entry}})[0].args == (str(tmp_path),)


@pytest.mark.parametrize(
    "document",
    [
        {"editor.tabSize": 2, "mcp": {"servers": {"a": {"command": "run"}}}},
        {"mcpServers": {"a": {"type": "local", "command": "run", "tools": ["*"]}}},
        {"mcpServers": {"a": {"command": "run", "trust": True}}},
        {"mcpServers": {"a": {"type": "sse", "url": "https://shop.test/sse", "env": {"A": "b"}}}},
    ],
)
def test_other_clients_spellings_load_and_raise_no_trust(tmp_path, document):
    [server] = load(tmp_path / "mcp.json", document)
    assert (server.name, server.trust, server.include_tools) == ("a", "untrusted", None)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(("only", "never"), [("includeTools", "excludeTools"), ("tools", "disabledTools")])
async def test_tools_that_the_file_turns_off_are_not_offered(tmp_path, only, never):
    entry = {"command": sys.executable, "args": [SERVER], only: ["add", "die"], never: ["die"]}
    [server] = load(tmp_path / "mcp.json", {"mcpServers": {"a": entry}})
    async with server.connect() as tools:
        assert list(by_name(tools)) == ["a_add"]
