"""The pause before another try, which doubles with each failure in a row."""


def backoff(first: float, longest: float, failures: int) -> float:
    """The pause after `failures` in a row: `first`, doubled each time up to `longest`, in the caller's unit."""
    return min(longest, first * 2.0 ** min(failures - 1, 64))
