"""Which old sessions stay, and in what order the rest can go.

1. A session that is in use stays, with all that is below it.
2. So does whatever a session that stays is below, or went on from.
3. A job, a chat or a session whose last run stopped short stays whole or goes whole.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.record.retention import Old, Reason


def staying(old: Sequence[Old], above: Sequence[Old] = ()) -> dict[str, Reason]:
    """Why each stays. `above` are parents that are not themselves to be erased now."""
    by_id = {each.id: each for each in (*old, *above)}
    needs, children = _needs(old), defaultdict[str | None, list[str]](list)
    for each in by_id.values():
        children[each.parent].append(each.id)
    reasons: dict[str, Reason] = {each.id: each.use for each in by_id.values() if each.use}
    whole = set[str]()

    def keep_below(top: str) -> list[str]:
        found = [top]
        for session_id in found:
            if session_id not in whole:
                whole.add(session_id)
                found += children.get(session_id, ())
                for child in children.get(session_id, ()):
                    reasons.setdefault(child, reasons[session_id])
        return found

    for session_id in list(reasons):
        keep_below(session_id)
    for each in old:
        if each.is_needed or any(later not in by_id for later in each.later_jobs):
            reasons.setdefault(each.id, "continued")
    unvisited = list(reasons)
    while unvisited:
        each = by_id[unvisited.pop()]
        if each.is_one_piece and not each.is_closed and each.id not in whole:
            unvisited += keep_below(each.id)
        for needed in needs.get(each.id) or [each.parent or ""]:
            if needed in by_id and needed not in reasons:
                reasons[needed] = "continued"
                unvisited.append(needed)
    return reasons


def in_order(going: Sequence[Old]) -> list[str]:
    """Order sessions for erasing, each before those it needs, so that what is left is whole wherever erasing stops."""
    needs = _needs(going)
    dependents = Counter(needed for each in needs.values() for needed in each)
    ready, ordered = [each.id for each in reversed(going) if not dependents[each.id]], []
    while ready:
        ordered.append(session_id := ready.pop())
        for needed in needs[session_id]:
            dependents[needed] -= 1
            if not dependents[needed] and needed in needs:
                ready.append(needed)
    return ordered


def _needs(old: Sequence[Old]) -> Mapping[str, Sequence[str]]:
    needs = {each.id: tuple(filter(None, (each.parent, each.base))) for each in old}
    for each in old:
        for later in each.later_jobs:
            if later in needs:
                needs[later] += (each.id,)
    return needs
