"""A gateway in a process of its own, and what that process has used."""

import re
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.launch import ROOT, VARIABLES

_START_SECONDS = 180


@dataclass(frozen=True)
class Running:
    """A gateway that listens. `url` is the base URL that an OpenAI client takes."""

    url: str
    key: str
    pid: int

    def cpu_seconds(self):
        """Of all its threads. This is Linux's clock for another process, which is far finer than /proc's ticks."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def peak_mb(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1024


def environment(home, **variables):
    return {**VARIABLES, "HOME": str(home), "PYTHONPATH": str(ROOT), **variables}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def started(command, home, variables, is_ready):
    """Runs `command` in `home` until the block ends, and gives its process id once `is_ready()`."""
    log = Path(home, "gateway.log")
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=home, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The gateway didn't start.")
            time.sleep(0.02)
        yield process.pid
        if process.poll() is not None:
            raise RuntimeError("The gateway ended by itself.")
    except Exception as error:
        error.add_note(f"The end of the log of {' '.join(map(str, command))}:\n{log.read_text()[-3000:]}")
        raise
    finally:
        process.kill()
        process.wait()
