"""What `orch.spend()` finds: a row for each group."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from actors.cost import Cost, UnknownReason
from actors.usage import Usage
from orchestrator.report.figures import Share
from orchestrator.report.grouping import TAG_PREFIX
from orchestrator.result import cost_fields


@dataclass(frozen=True, slots=True, repr=False)
class SpendRow:
    """The requests of one group, with their usage and a result's five cost fields.

    A value of the group is None if it is not grouped by, or if these requests have none, such as no allowance.
    """

    columns: tuple[str, ...]
    values: tuple[str | None, ...]
    share: Share

    def __repr__(self) -> str:
        return f"<SpendRow {self.group}, requests={self.requests}, cost={self.cost}>"

    @property
    def group(self) -> dict[str, str | None]:
        """The values under the names in `by`. With "request" come "provider_request_id" and "admitted_at"."""
        return dict(zip(self.columns, self.values, strict=True))

    @property
    def allowance(self) -> str | None:
        """The key of the nearest one."""
        return self.group.get("allowance")

    @property
    def model(self) -> str | None:
        return self.group.get("model")

    @property
    def day(self) -> str | None:
        """The UTC day that admitted them, as in "2027-03-31"."""
        return self.group.get("day")

    @property
    def api_key(self) -> str | None:
        """The name of the row's API key."""
        return self.group.get("api_key")

    @property
    def tags(self) -> dict[str, str | None]:
        named = self.group.items()
        return {name.removeprefix(TAG_PREFIX): value for name, value in named if name.startswith(TAG_PREFIX)}

    @property
    def request(self) -> str | None:
        return self.group.get("request")

    @property
    def provider_request_id(self) -> str | None:
        return self.group.get("provider_request_id")

    @property
    def requests(self) -> int:
        """How many requests were admitted, billed or not."""
        return self.share.requests

    @property
    def unknown_requests(self) -> int:
        return self.share.unknown_requests

    @property
    def usage(self) -> Usage:
        """The total usage of the requests that reported any."""
        return self.share.usage

    @property
    def cost(self) -> Cost:
        return self.share.cost

    @property
    def cost_usd(self) -> Decimal | None:
        return self.cost.usd

    @property
    def cost_status(self) -> Literal["known", "unknown"]:
        return self.cost.status

    @property
    def cost_reason(self) -> UnknownReason | None:
        return self.cost.reason

    @property
    def known_usd(self) -> Decimal:
        return self.cost.known_usd

    @property
    def upper_bound_usd(self) -> Decimal | None:
        return self.cost.upper_bound_usd

    def as_dict(self) -> dict[str, Any]:
        """The row as it appears in the command's JSON."""
        counts = {"requests": self.requests, "unknown_requests": self.unknown_requests, "usage": self.usage}
        return self.group | cost_fields(self.cost) | counts


class SpendRows(list[SpendRow]):
    """The rows of `orch.spend()`, with their `total` and what was asked for.

    The `unverified_trees` add nothing to any group. They have the last row, whose cost is `unverified_record`, and
    `problems` says what is wrong with the first hundred.
    """

    def __init__(
        self,
        rows: Iterable[SpendRow],
        total: SpendRow,
        by: tuple[str, ...],
        since: datetime | None,
        until: datetime | None,
        allowance: str | None,
        unverified_trees: int,
        problems: Mapping[str, str],
    ) -> None:
        super().__init__(rows)
        self.total = total
        self.by = by
        self.since = since
        self.until = until
        self.allowance = allowance
        self.unverified_trees = unverified_trees
        self.problems = problems
