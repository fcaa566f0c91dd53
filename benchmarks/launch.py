"""The peers' environment, and the clean processes in which measurements run."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
PEERS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator-benchmarks"

# A worker inherits nothing else, so no real key, proxy or exporter's address reaches it.
VARIABLES = {
    "PATH": os.defpath,
    "OPENAI_API_KEY": "sk-" + "not-a-real-key-" * 4,  # As long as a real one, which we keep out of replies.
    "ANTHROPIC_API_KEY": "sk-ant-" + "not-a-real-key-" * 4,
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}
_WORKER_SECONDS = 600


@dataclass(frozen=True)
class Launcher:
    peers: Path = PEERS
    collector: str = "default"

    def install(self):
        install(self.peers, REQUIREMENTS.read_text())

    def measure(self, target, /, *, peer=False, backend="asyncio", collector=None, home=None, **arguments):
        command = ["-m", "benchmarks.worker", target, backend, collector or self.collector, json.dumps(arguments)]
        return json.loads(self.python(command, peer=peer, home=home).splitlines()[-1])

    def python(self, arguments, *, peer=False, home=None):
        with scratch_folder() as scratch:
            ran = subprocess.run(
                [self.peers / "bin" / "python" if peer else sys.executable, *arguments],
                cwd=ROOT,
                env={**VARIABLES, "HOME": scratch, "ORCHESTRATOR_HOME": home or scratch},
                capture_output=True,
                text=True,
                timeout=_WORKER_SECONDS,
            )
        if ran.returncode:
            raise SystemExit(f"{ran.stderr[-5000:]}\nThis measurement failed: {' '.join(map(str, arguments))}")
        return ran.stdout


def install(folder, requirements):
    """Makes `folder` an environment that has `requirements`, the text of a requirements file."""
    stamp, wanted = folder / "installed.txt", folder / "requirements.txt"
    if stamp.exists() and stamp.read_text() == sys.version + requirements:
        return
    print(f"Installing into {folder} ...", flush=True)
    venv.create(folder, with_pip=True, symlinks=True)
    wanted.write_text(requirements)
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "-qq", "-r", wanted], check=True)
    stamp.write_text(sys.version + requirements)


@contextmanager
def scratch_folder():
    """Under /var/tmp, since /tmp is often held in memory, where a commit costs nothing."""
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir="/var/tmp") as folder:
        yield folder
