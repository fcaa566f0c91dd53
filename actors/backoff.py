"""The pause before another try, which doubles with each failure in a row."""


def backoff(first: float, longest: float, failures: int) -> float:
    """`first` after one failure, in whatever unit the caller uses."""
    return min(longest, first * 2.0 ** min(failures - 1, 64))
