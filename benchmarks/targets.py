"""The targets, each a ratio of medians from one part of one run."""

from dataclasses import dataclass
from statistics import median

from benchmarks.names import BACKENDS, FRAMEWORKS, OURS, RAW, SDK_LOOPS
from benchmarks.parts import CROWD, SESSIONS

FLAT = 1.1


@dataclass(frozen=True)
class Target:
    """`ratios` has one for each event loop, or one in all. A `goal` is something to push toward."""

    name: str
    ratios: list[float]
    limit: float | None
    goal: float | None = None


def targets(results):
    for part, rows in results.items():
        if part in _JUDGES:
            yield from _JUDGES[part](rows)


def _middle(rows, name, field):
    return median(reading[field] for reading in rows[name])


def _over_best(rows, field, others):
    best = min(_middle(rows, other, field) for other in others)
    return [_middle(rows, name, field) / best for name in OURS]


def _burst(rows):
    yield Target("CPU, single writes / fastest framework", _over_best(rows, "cpu_ms", FRAMEWORKS), 0.1, 0.05)
    yield Target("CPU, single writes / faster SDK loop", _over_best(rows, "cpu_ms", SDK_LOOPS), 1)


def _paced(rows):
    yield Target("CPU, paced / faster SDK loop", _over_best(rows, "cpu_ms", SDK_LOOPS), 1)
    yield Target("CPU, paced / raw socket", _over_best(rows, "cpu_ms", [RAW]), 1.5, 1.2)


def _alone(rows):
    yield Target("CPU, one agent alone / faster SDK loop", _over_best(rows, "cpu_ms", SDK_LOOPS), 0.5, 0.33)


def _crowd(rows):
    """A run in which an agent fails to finish gives no reading at all."""
    assert all(reading["most_at_once"] == CROWD for name in OURS for reading in rows[f"{name}, {CROWD}"])
    ratios = [_middle(rows, f"{name}, {CROWD}", "cpu_ms") / _middle(rows, f"{name}, 100", "cpu_ms") for name in OURS]
    yield Target(f"CPU, {CROWD:,} agents, all finishing / 100", ratios, 1.4, FLAT)


def _memory(rows):
    yield Target("Memory per agent / leanest framework", _over_best(rows, "kb_per_agent", FRAMEWORKS), 1 / 3)
    yield Target("Memory per agent / raw socket", _over_best(rows, "kb_per_agent", [RAW]), None, 1)


def _growth(rows):
    yield Target("Turn 200 / turn 10", [_middle(rows, name, "ratio") for name in OURS], 1.5, FLAT)


def _imports(rows):
    fastest = min(median(rows[name]) for name in FRAMEWORKS)
    yield Target("Import / fastest framework", [median(rows["orchestrator"]) / fastest], 1 / 4)


def _sizes(rows):
    for operation, name in (
        ("fork", "Fork, 1,000 turns / 10"),
        ("open", "Opening a tree, 1,000,000 entries / 1,000"),
        ("release", "Release, 10,000 waiters / 100"),
    ):
        ratios = [median(large / small for small, large in rows[f"{operation}, {backend}"]) for backend in BACKENDS]
        yield Target(name, ratios, 2, FLAT)


def _sessions(rows):
    ratios = [max(rows[backend][0]) / rows[backend][0][0] for backend in BACKENDS]
    yield Target(f"Memory, up to {SESSIONS:,} sessions / first {SESSIONS // 10:,}", ratios, FLAT)


def _safety(rows):
    worst = max(each["invoice_usd"] for reading in rows["orchestrator"] for each in reading.values())
    yield Target("Highest invoice / ceiling", [worst], 1)


_JUDGES = {
    judge.__name__[1:]: judge
    for judge in (_burst, _paced, _alone, _crowd, _memory, _growth, _imports, _sizes, _sessions, _safety)
}
