"""Reads the token counts of a reply."""

from actors.usage import Usage
from orchestrator.providers.wire_json import Json


def count(counts: Json | None, name: str) -> int:
    """A count that may be left out when it is zero."""
    value = counts.get(name) if counts else None
    if value is None:
        return 0
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise ValueError(name)
    return int(value)


def has_counts(counts: Json | None, *names: str) -> bool:
    return counts is not None and None not in map(counts.get, names)


def inclusive_usage(
    prompt: int, read: int, written: int, output: int, total: int, reasoning: int, searches: int = 0
) -> Usage:
    """Disjoint classes from OpenAI-style counts, whose prompt includes what the cache read and wrote."""
    # OpenRouter can count, and charge, the same tokens as both read and written.
    uncached = prompt - read - written if read + written <= prompt else prompt - max(read, written)
    # Some servers leave reasoning out of the output, and show it only in the total.
    hidden = max(0, total - prompt - output)
    output += hidden
    return Usage(uncached, read, written, 0, output, min(output, max(reasoning, hidden)), searches)
