"""The parts of a run. Each gives, for every row of its table, one reading for each repeat."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.launch import scratch_folder
from benchmarks.names import BACKENDS, CONTENDERS, IMPORTS, LIMITERS, OURS

CROWD, SESSIONS = 10_000, 50_000
SIZES = {"fork": [10, 1_000], "open": [1_000, 1_000_000], "release": [100, 10_000]}


def _in_turn(jobs, repeats, at_once=1):
    """Repeats are interleaved, so a slow minute falls on every row. Only what isn't timed runs `at_once`."""
    with ThreadPoolExecutor(at_once) as pool:
        readings = list(pool.map(lambda job: job(), [*jobs.values()] * repeats))
    return {name: readings[index :: len(jobs)] for index, name in enumerate(jobs)}


def _contenders(launcher, target, names=CONTENDERS, **arguments):
    return {name: partial(launcher.measure, target, **CONTENDERS[name], **arguments) for name in names}


def burst(launcher, repeats):
    return _in_turn(_contenders(launcher, "turns:cpu", agents=100, turns=10), repeats)


def paced(launcher, repeats):
    return _in_turn(_contenders(launcher, "turns:cpu", agents=100, turns=3, pace_seconds=0.02), repeats)


def alone(launcher, repeats):
    """One agent at a time, so that no commit is shared. It makes thirty runs."""
    return _in_turn(_contenders(launcher, "turns:cpu", agents=1, turns=10, waves=30), repeats)


def crowd(launcher, repeats):
    """With Python's own collector settings. No reply comes until every agent's request is open.

    The small case is run twenty times.
    """
    jobs = {
        f"{name}, {agents}": job
        for agents, waves in ((100, 20), (CROWD, 1))
        for name, job in _contenders(
            launcher, "turns:cpu", OURS, collector="default", agents=agents, turns=2, waves=waves, gather=agents
        ).items()
    }
    return _in_turn(jobs, repeats)


def memory(launcher, repeats):
    """With Python's own collector settings: the tuned ones would charge a library for garbage not yet collected."""
    jobs = _contenders(launcher, "turns:memory", collector="default", few=50, many=300, turns=2)
    return _in_turn(jobs, repeats, at_once=2)


def growth(launcher, repeats):
    return _in_turn(_contenders(launcher, "turns:growth"), repeats)


def imports(launcher, repeats):
    def cpu_ms(statement, peer):
        program = f"from time import process_time as now\nstart = now()\n{statement}\nprint(now() - start)"
        return float(launcher.python(["-c", program], peer=peer)) * 1000

    jobs = {name: partial(cpu_ms, *how) for name, how in IMPORTS.items()}
    return {name: readings[1:] for name, readings in _in_turn(jobs, repeats + 1).items()}  # The first compiles.


def sizes(launcher, repeats):
    with scratch_folder() as home:
        trees = launcher.measure("sizes:build_trees", home=home, sizes=SIZES["open"])
        jobs = {}
        for backend in BACKENDS:
            measure = partial(launcher.measure, backend=backend)
            jobs[f"fork, {backend}"] = partial(measure, "sizes:fork", sizes=SIZES["fork"])
            jobs[f"open, {backend}"] = partial(measure, "sizes:open_tree", home=home, trees=trees)
            jobs[f"release, {backend}"] = partial(measure, "sizes:release", sizes=SIZES["release"])
        return _in_turn(jobs, repeats)


def sessions(launcher, repeats):
    """Once: its own ten readings show the spread."""
    measure = partial(launcher.measure, "sizes:short_sessions", collector="default", sessions=SESSIONS)
    return _in_turn({backend: partial(measure, backend=backend) for backend in BACKENDS}, 1, at_once=2)


def commits(launcher, repeats):
    import pytest

    from tests.parts import postgres_server

    rows = {}
    with scratch_folder() as home, ExitStack() as stack:
        try:
            postgres = stack.enter_context(postgres_server())
        except (pytest.skip.Exception, pytest.fail.Exception) as absent:
            raise SystemExit(str(absent)) from None
        for name, record in (("SQLite", f"{home}/record.db"), ("PostgreSQL", postgres.url)):
            launcher.measure("commits:prepare", home=home, record=record)
            for processes in (1, 2, 4):
                kinds = [(1, True), (100, True), *([(100, False)] if processes > 1 else [])]
                meeting = str(Path(home, f"{name}-{processes}"))
                write = partial(launcher.measure, "commits:write", home=home, record=record, meeting=meeting)
                write = partial(write, processes=processes, laps=kinds * repeats, seconds=1)
                writers = _in_turn({index: partial(write, index=index) for index in range(processes)}, 1, processes)
                for (agents, is_shared), *each in zip(kinds * repeats, *(w[0] for w in writers.values()), strict=True):
                    total = {field: sum(lap[field] for lap in each) for field in each[0]}
                    total["slowest_commit_ms"] = max(lap["slowest_commit_ms"] for lap in each)
                    ceilings = "one ceiling" if is_shared else "a ceiling each"
                    rows.setdefault(f"{name}, {processes} x {agents}, {ceilings}", []).append(total)
    return rows


def safety(launcher, repeats):
    jobs = {
        name: partial(launcher.measure, "safety:invoices", limiter=limiter, peer=not limiter.startswith("ours"))
        for name, limiter in LIMITERS.items()
    }
    return _in_turn(jobs, repeats, at_once=2)


PARTS = {
    part.__name__: part
    for part in (burst, paced, alone, crowd, memory, growth, imports, sizes, sessions, commits, safety)
}
