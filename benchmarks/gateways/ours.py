"""Our gateway in both forms, each on a new record."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import anyio

from benchmarks.gateways.processes import Running, environment, free_port, listens, started
from benchmarks.gateways.work import MODEL, OUTPUT_LIMIT_TOKENS, OUTPUT_USD, WINDOW_TOKENS
from benchmarks.records import empty_record
from benchmarks.work import INPUT_USD
from orchestrator import Orchestrator, sign_card

_COMMAND = (sys.executable, "-m", "orchestrator")
# After five losses in a row a model rests, for longer each time. By default a lone client would wait through minutes.
_WAIT_SECONDS = 30


@contextmanager
def service(provider_url, limit_usd, postgres_url=None):
    """`orchestrator gateway`, with an API key under an allowance."""
    with _home(provider_url, postgres_url) as (home, variables):

        def run(*arguments):
            command = [*_COMMAND, *arguments, "--output-format", "json"]
            return json.loads(subprocess.check_output(command, cwd=home, env=variables))

        run("allowances", "set", "shop", "--max-usd", str(limit_usd))
        key, port = run("api-keys", "create", "clients", "--allowance", "shop")["api_key"], free_port()
        command = [*_COMMAND, "gateway", "--port", port, "--wait-seconds", _WAIT_SECONDS]
        with started(command, home, variables, partial(listens, port)) as pid:
            yield Running(f"http://127.0.0.1:{port}/openai/v1", key, pid)


@contextmanager
def in_program(provider_url, limit_usd):
    """`orch.gateway(max_usd=...)`, as `orchestrator exec` opens it. `exec` itself would stop clients that go on."""
    with _home(provider_url) as (home, variables):
        address = Path(home, "address.json")
        arguments = json.dumps({"limit_usd": str(limit_usd), "address": str(address)})
        command = [sys.executable, "-m", "benchmarks.worker", "gateways.ours:serve", "asyncio", "tuned", arguments]
        with started(command, home, variables, address.exists) as pid:
            yield Running(*json.loads(address.read_text()), pid)


async def serve(limit_usd, address):
    async with Orchestrator() as orch, orch.gateway(max_usd=limit_usd) as gateway:
        draft = Path(f"{address}.new")
        draft.write_text(json.dumps([gateway.base_url("openai"), gateway.api_key]))
        draft.rename(address)
        await anyio.sleep_forever()


@contextmanager
def _home(provider_url, postgres_url=None):
    with empty_record(postgres_url) as (home, record):
        terms = {"context_window": WINDOW_TOKENS, "output_limit": OUTPUT_LIMIT_TOKENS}
        sign_card(home, f"openai-chat:{MODEL}", base_url=provider_url, input=INPUT_USD, output=OUTPUT_USD, **terms)
        yield home, environment(home, ORCHESTRATOR_HOME=home, ORCHESTRATOR_RECORD=record, OPENAI_BASE_URL=provider_url)
