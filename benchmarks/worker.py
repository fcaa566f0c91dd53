"""One measurement in a fresh process: `python -m benchmarks.worker MODULE:FUNCTION BACKEND GC ARGUMENTS_AS_JSON`."""

import gc
import importlib
import json
import resource
import sys
from functools import partial

import anyio

from benchmarks.loopback import stay_on_loopback


def main(target, backend, collector, arguments):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    stay_on_loopback()
    if collector == "tuned":
        gc.set_threshold(50_000, 20, 100)
    module, name = target.split(":")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    print(json.dumps(anyio.run(partial(measure, **json.loads(arguments)), backend=backend)))


if __name__ == "__main__":
    main(*sys.argv[1:])
