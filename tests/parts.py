"""Real programs for tests, each on a free loopback port. `make parts` installs them.

A test whose part is missing is skipped with the reason, or fails when CI=true.
"""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator-ci"
MODEL = CACHE / "smollm2-135m-instruct-q8.gguf"
CHAT_TEMPLATE = Path(__file__).parent.parent / "scripts" / "chat_template.jinja"
START_SECONDS = 120
STOP_SECONDS = 60


def missing(part):
    reason = f"{part} is not installed. Run: make parts"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program_path(name, *folders):
    """A program in one of `folders` or on PATH, such as `bwrap` or `tmux`."""
    search = os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    return shutil.which(name, path=search) or missing(name)


def chromium_path():
    return shutil.which("chromium-browser") or shutil.which("google-chrome") or program_path("chromium")


def free_port():
    """From below the system's own range, or another test's connection could take it before the server starts."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(20_000))) as listener:
            return listener.getsockname()[1]


class Server:
    """A server's `process`, with its `url` and its `address` (host:port). Both stay the same across restarts."""

    def __init__(self, command, port, url, is_ready, stop_signal=signal.SIGKILL, **process_options):
        self.url = url
        self.port = port
        self.address = f"127.0.0.1:{port}"
        self._command = [str(word) for word in command]
        self._is_ready = is_ready
        self._stop_signal = stop_signal
        self._process_options = process_options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        with tempfile.TemporaryFile() as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._process_options
            )
            deadline = time.monotonic() + START_SECONDS
            try:
                while not self._is_ready():
                    if self.process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        pytest.fail(f"{self._command[0]} did not start:\n{log.read().decode(errors='replace')[-3000:]}")
                    time.sleep(0.05)
            except BaseException:
                self.stop()
                raise

    def stop(self):
        self.process.send_signal(self._stop_signal)
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.process.kill()

    def restart(self):
        """Stop as in a crash, with no chance to save anything, and start again."""
        self.stop()
        self.start()


@contextmanager
def llama_server(parallel=4, context=8192):
    """llama.cpp with SmolLM2-135M-Instruct. `url` has no /v1. Each slot's window is `context / parallel` tokens."""
    program = program_path("llama-server", CACHE / "llama" / "bin")
    if not MODEL.exists():
        missing("SmolLM2-135M-Instruct")
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        try:
            return httpx2.get(f"{url}/health", trust_env=False).status_code == 200
        except httpx2.TransportError:
            return False

    command = [program, "--model", MODEL, "--alias", "smollm2", "--host", "127.0.0.1", "--port", port]
    command += ["--ctx-size", context, "--parallel", parallel, "--threads", 1]
    command += ["--jinja", "--chat-template-file", CHAT_TEMPLATE]
    with Server(command, port, url, is_ready) as server:
        yield server


@contextmanager
def postgres_server(syncs=True):
    """An empty PostgreSQL cluster. `restart()` goes through crash recovery."""
    debian_folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    programs = Path(program_path("initdb", *debian_folders)).resolve().parent
    port = free_port()
    url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        options = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        create = [programs / "initdb", "-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8"]
        subprocess.run([*create, "--no-locale", "--no-sync"], check=True, stdout=subprocess.DEVNULL, **options)
        command = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", ""]
        command += [] if syncs else ["-F"]
        is_ready = _succeeds(programs / "pg_isready", "-d", url)
        with Server(command, port, url, is_ready, signal.SIGQUIT, **options) as server:
            yield server


@contextmanager
def temporal_server():
    """Temporal's development server, with the namespace `default`. Clients take its `address`."""
    program = program_path("temporal", CACHE / "temporal" / "bin")
    port = free_port()
    address = f"127.0.0.1:{port}"
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
    is_ready = _succeeds(program, "workflow", "list", "--address", address)
    with Server(command, port, f"http://{address}", is_ready) as server:
        yield server


def _succeeds(*command):
    return lambda: subprocess.run(command, capture_output=True, timeout=START_SECONDS).returncode == 0
