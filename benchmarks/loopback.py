"""Run a program that may look up no other host: `python -m benchmarks.loopback SCRIPT ARGUMENTS`."""

import runpy
import socket
import sys
from functools import partial


def stay_on_loopback():
    """A second guard, after each library's own switch for tracing and telemetry."""
    socket.getaddrinfo = partial(_look_up, socket.getaddrinfo)


def _look_up(getaddrinfo, host, *arguments, **options):
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise socket.gaierror(f"The benchmarks stay on loopback, so {host!r} was not looked up.")
    return getaddrinfo(host, *arguments, **options)


if __name__ == "__main__":
    stay_on_loopback()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
