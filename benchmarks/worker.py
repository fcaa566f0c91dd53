"""One measurement in a fresh process: `python -m benchmarks.worker MODULE:FUNCTION BACKEND GC ARGUMENTS_AS_JSON`."""

import gc
import importlib
import json
import resource
import socket
import sys
from functools import partial

import anyio


def main(target, backend, collector, arguments):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    socket.getaddrinfo = partial(_loopback_only, socket.getaddrinfo)
    if collector == "tuned":
        gc.set_threshold(50_000, 20, 100)
    module, name = target.split(":")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    print(json.dumps(anyio.run(partial(measure, **json.loads(arguments)), backend=backend)))


def _loopback_only(getaddrinfo, host, *arguments, **options):
    """A second guard, after each library's own switch for tracing and telemetry."""
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise socket.gaierror(f"The benchmarks stay on loopback, so {host!r} was not looked up.")
    return getaddrinfo(host, *arguments, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
