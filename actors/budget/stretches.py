"""Where an account's entries lie in its tree's chain, so that a reader can pass over those of its neighbours.

A stretch is a pair of sequence numbers: it has the entries after the first, up to the second. A checkpoint adds its own
stretch to each account that changed in it. They are sealed with the account, and cost no write of their own.
"""

Stretches = tuple[tuple[int, int], ...]

MAX_STRETCHES = 64


def with_stretch(stretches: Stretches, after_seq: int, last_seq: int) -> Stretches:
    """Add a stretch at the end. If there are then too many, the two with the smallest gap between them are joined."""
    if stretches and stretches[-1][1] >= after_seq:
        return (*stretches[:-1], (stretches[-1][0], last_seq))
    more = (*stretches, (after_seq, last_seq))
    if len(more) <= MAX_STRETCHES:
        return more
    at = min(range(MAX_STRETCHES), key=lambda index: more[index + 1][0] - more[index][1])
    return (*more[:at], (more[at][0], more[at + 1][1]), *more[at + 2 :])
