"""A gateway's worker processes, which accept on one socket, and the process that keeps them running.

A worker writes a line once it serves, and takes orders on its stdin. It drains when that ends too, as it does if its
supervisor is killed. Orders aren't signals, since a service manager signals every process, and a worker would take
ours for a second one.
"""

import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import anyio
from anyio.abc import Process

from actors.errors import OrchestratorError
from orchestrator import log
from orchestrator.admin.metrics.counts import RESTARTS, clear_gauges
from orchestrator.admin.metrics.tally import Tally, new_tally_file
from orchestrator.cli.output import note
from orchestrator.cli.signals import receiving_signals
from orchestrator.orchestrator import Orchestrator
from orchestrator.task_groups import alongside, ungrouped

WORKER_FLAG = "--as-worker"

# A worker that keeps dying young is started ever more slowly.
_YOUNG_SECONDS, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10.0, 0.1, 5.0
_DRAIN, _CUT = b"d", b"c"
_CLOSED_PIPE = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Workers:
    """The workers of one gateway. Each runs the command with `words`, and is given the listener and the tallies."""

    def __init__(self, count: int, listener: socket.socket, words: Sequence[str], variables: Mapping[str, str]) -> None:
        self._count = count
        self._listener = listener
        self._words = words
        self._variables = variables
        self._running: set[Process] = set()
        self._yet_to_serve = count
        self._stopping = anyio.Event()
        self._has_failed = False

    async def run(self, on_serving: Callable[[], None]) -> None:
        """Run the workers until a signal, then until each has drained. `on_serving` is called once, when all serve."""
        with ExitStack() as stack, ungrouped():
            signals = stack.enter_context(receiving_signals())
            tallies = [stack.enter_context(new_tally_file()).fileno() for _ in range(self._count)]
            async with alongside(lambda: self._obey(signals)), anyio.create_task_group() as tasks:
                for place in range(self._count):
                    tasks.start_soon(self._keep, tallies[place:] + tallies[:place], on_serving)
        if self._has_failed:
            raise OrchestratorError("A worker ended before it served. To see why, try with --workers 1.")

    async def _keep(self, tallies: list[int], on_serving: Callable[[], None]) -> None:
        """Keep one worker running, and restart it when it ends. Each goes on from the tally of the one before."""
        tally, pause_seconds, is_first = Tally(tallies[0]), 0.0, True
        tally.add(RESTARTS, 0)
        while not self._stopping.is_set():
            began_at = anyio.current_time()
            try:
                ending = f"exit code {await self._run_one(tallies, on_serving if is_first else None)}"
            except OSError as error:  # The machine is short of processes, memory or descriptors.
                ending = f"not started: {error.strerror}"
            clear_gauges(tally)
            if self._stopping.is_set():
                return
            if self._yet_to_serve:
                log.warn("gateway_worker_ended", how=ending)
                self._has_failed = True
                await self._drain()
                return
            log.warn("gateway_worker_ended", how=ending, effect="another takes its place")
            tally.add(RESTARTS)
            is_first, is_young = False, anyio.current_time() - began_at < _YOUNG_SECONDS
            pause_seconds = min(2 * pause_seconds or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS) * is_young
            with anyio.move_on_after(pause_seconds):
                await self._stopping.wait()

    async def _run_one(self, tallies: list[int], on_serving: Callable[[], None] | None) -> int:
        async with await self._start(tallies) as process:
            self._running.add(process)
            try:
                if self._stopping.is_set():
                    await self._drain()
                if await _says_it_serves(process) and on_serving:
                    self._yet_to_serve -= 1
                    if not (self._yet_to_serve or self._stopping.is_set()):
                        on_serving()
                return await process.wait()
            finally:
                self._running.remove(process)

    async def _start(self, tallies: list[int]) -> Process:
        with self._listener.dup() as listener:  # Ours may be closed meanwhile.
            descriptors = [listener.fileno(), *tallies]
            words = [*self._words, WORKER_FLAG, ",".join(map(str, descriptors))]
            return await anyio.open_process(
                [sys.executable, "-P", "-m", "orchestrator", *words],  # With -P, nothing comes from the current folder.
                stderr=None,
                env=os.environ | dict(self._variables),
                pass_fds=descriptors,
                start_new_session=True,
            )

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        await anext(signals)
        note("Stopping. Each worker finishes its replies in flight; a second signal cuts them.")
        await self._drain()
        await anext(signals)
        await self._order(_CUT)
        await anext(signals)
        for process in self._running:
            with suppress(ProcessLookupError):
                process.kill()

    async def _drain(self) -> None:
        self._stopping.set()
        self._listener.close()
        await self._order(_DRAIN)

    async def _order(self, order: bytes) -> None:
        for process in list(self._running):
            with suppress(*_CLOSED_PIPE):
                assert process.stdin
                await process.stdin.send(order)


async def _says_it_serves(process: Process) -> bool:
    assert process.stdout
    with suppress(anyio.EndOfStream):
        return bool(await process.stdout.receive())
    return False


def inherited(descriptors: str) -> tuple[socket.socket, list[Tally]]:
    """The listener and the tallies that a worker inherits, read from the argument after `WORKER_FLAG`."""
    listener, *tallies = map(int, descriptors.split(","))
    return socket.socket(fileno=listener), [Tally(each) for each in tallies]


async def follow_supervisor(orch: Orchestrator) -> None:
    """Tell the supervisor that this worker is about to serve, and then follow its orders on stdin."""
    with suppress(OSError):  # The supervisor may be gone already.
        os.write(1, b"\n")
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(0)
            order = os.read(0, 1)
            tasks.start_soon(partial(orch.engine.drain, 0) if order == _CUT else orch.drain)
            if not order:
                return
