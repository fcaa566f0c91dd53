"""Keys are taken out of the logs of the libraries that carry them, and the host's own logging is left alone."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import Agent, McpServer
from orchestrator.testing import offline
from tests.cli.simulated import SONNET

pytestmark = pytest.mark.anyio
SERVER = str(Path(__file__).parent / "mcp" / "mcp_server.py")
KEY = "sk-sample-0123456789"
NOISY = """
import json, os, runpy, sys
notice = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": os.environ["TOKEN"], "data": 1}}
print(json.dumps(notice), os.environ["TOKEN"], sep="\\n", flush=True)
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@pytest.mark.parametrize("name", ["client.billing", "mcp.billing", "httpx2.billing"])
async def test_a_logger_of_the_host_gets_no_filter(name):
    logger = logging.getLogger(name)
    async with offline("Done.") as orch:
        await (await orch.start(Agent(SONNET))).run("Go.")
    assert logger.filters == []


@pytest.mark.slow
async def test_a_name_shared_with_the_mcp_library_keeps_the_hosts_records_and_loses_keys(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    server = McpServer(sys.executable, ["-c", NOISY, SERVER], env={"TOKEN": KEY, "REGION": "northern"})
    async with server.connect():
        logger = logging.getLogger("client")
        logger.info("Billing %s", "northern")
        assert caplog.records[-1].args == ("northern",)
        monkeypatch.setattr(logger, "propagate", False)
        logger.info("%d invoices", "a mistake that must not raise")
    assert {"client", "mcp.client.stdio"} <= {each.name for each in caplog.records if "[hidden]" in each.getMessage()}
    assert KEY not in caplog.text


def test_the_first_warning_is_logged_even_with_no_file_descriptor_left():
    program = (
        "import resource; from orchestrator import log; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3)); "
        "log.warn('record_failed', error='Too many open files')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr.startswith("event=record_failed") and "Too many open files" in done.stderr
