"""The spend that callers get."""

from orchestrator.report.spend_rows import SpendRows


class Spend(SpendRows):
    """The list of rows that `orch.spend()` gives. Its other fields are those of `SpendRows`."""

    def html(self) -> str:
        """One page with charts, which loads nothing and runs no script."""
        from orchestrator.report.spend_page import render

        return render(self)
