"""A process that has done the command's imports, and forks for each command. That saves most of a short one's time.

`python warm.py SOCKET` is that process, and it ends when its stdin does. `warm_client.py` stands in for one command.
"""

import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import threading

LIBRARIES = ("anyio._backends._asyncio", "genai_prices.data", "jsonschema", "psycopg", "pydantic.main", "structlog")


def _import_everything():
    import orchestrator.cli

    for module in pkgutil.iter_modules(orchestrator.cli.__path__, "orchestrator.cli."):
        importlib.import_module(module.name)
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()


def _next_client(listener):
    """It returns in a new process, for each client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()
    sys.exit()


def _report_on(pid, client):
    def end_with_client():
        client.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_client, daemon=True).start()
    client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def main():
    with socket.create_server(sys.argv[1], family=socket.AF_UNIX) as listener:
        _import_everything()
        print(flush=True)
        client = _next_client(listener)
    *streams, folder = socket.recv_fds(client, 1, 4)[1]
    with client.makefile("rb") as sent:
        words, variables = marshal.load(sent)
    if pid := os.fork():
        _report_on(pid, client)
    client.close()
    os.fchdir(folder)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in (*streams, folder):
        os.close(descriptor)
    os.environb.clear()
    os.environb.update(variables)
    sys.argv[1:] = words
    runpy.run_module("orchestrator", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
