"""The report that callers get."""

from orchestrator.report.figures import Figures


class Report(Figures):
    """The cost of a session or an allowance, by agent, model and request. Its fields are those of `Figures`."""

    __slots__ = ()

    def html(self) -> str:
        """One page that loads nothing, runs no script and holds no message."""
        from orchestrator.report.page import render

        return render(self)
