"""Server workers in processes of their own, on one record."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import uvicorn

from benchmarks.faults.provider import MODELS, make_agent
from benchmarks.launch import ROOT, VARIABLES
from orchestrator import Orchestrator
from orchestrator.server import Caller, Offer, Service

CONVERSATION_USD = "0.50"


def offer_name(model, has_ceiling):
    return f"{model.partition(':')[0]}-{'capped' if has_ceiling else 'open'}"


async def serve(descriptor, record, limits_usd, on_loss, silence_seconds):
    def authenticate(request):
        tenant = request.headers["x-tenant"]
        return Caller(tenant, allowance=limits_usd[int(tenant)])

    offers = {
        offer_name(model, max_usd): Offer(make_agent(model, silence_seconds), max_usd=max_usd)
        for model in MODELS
        for max_usd in (CONVERSATION_USD, None)
    }
    # With no period, a run across the end of a month has the same limits.
    options = {"period": None, "on_loss": on_loss, "orchestrator": Orchestrator(record=record)}
    service = Service(offers, authenticate=authenticate, **options)
    config = uvicorn.Config(service, log_level="warning", timeout_keep_alive=3600)
    await uvicorn.Server(config).serve([socket.socket(fileno=descriptor)])


class Worker:
    """One worker's address and process. The port stays ours while the process is dead."""

    def __init__(self, home, provider, **arguments):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.name, self.is_up = None, False
        self._home, self._provider, self._arguments = home, provider, arguments
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self._listener.close()

    async def start(self, name, http):
        self.name, descriptor = name, self._listener.fileno()
        variables = VARIABLES | {"HOME": self._home, "ORCHESTRATOR_HOME": self._home}
        for variable, value in self._provider.environment().items():
            variables[variable] = f"key-of-{name}" if variable.endswith("_KEY") else value
        arguments = json.dumps({"descriptor": descriptor, **self._arguments})
        command = [sys.executable, "-m", "benchmarks.worker", "faults.workers:serve", "asyncio", "tuned", arguments]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=variables, pass_fds=[descriptor], stdout=log, stderr=log
            )
        while not self.is_up:
            self.check_alive()
            with anyio.move_on_after(1):
                self.is_up = (await http.get(f"{self.url}/health")).is_success

    def check_alive(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self.name} ended by itself:\n{self._log.read_text()[-3000:]}")

    def kill(self):
        self.is_up = False
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def _log(self):
        return Path(self._home, f"{self.name}.log")
