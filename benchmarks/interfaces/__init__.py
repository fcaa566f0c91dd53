"""What each interface costs beside a plainer way to do the same work, and how that grows with the input."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """One `value` from one run. It is judged over its `baseline`, or as it is where there is none.

    `limit` is what that must not pass, and `goal` is something to push toward.
    """

    name: str
    unit: str
    value: float
    baseline: float | None = None
    limit: float | None = None
    goal: float | None = None

    @property
    def figure(self):
        return self.value if self.baseline is None else self.value / self.baseline
