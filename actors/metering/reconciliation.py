"""The operator's signed verdict on a request that was lost, or that cost more than its hold."""

from dataclasses import dataclass

import orjson

from actors.usage import Usage, stored_usage


@dataclass(frozen=True, slots=True)
class Reconciliation:
    """One verdict: attested `usage`, a write-off at the request's bound, or one that `accepts_excess` over it."""

    tree: str
    request_id: str
    usage: Usage | None
    signature: str = ""
    accepts_excess: bool = False

    def statement(self) -> bytes:
        """The bytes that the operator signs."""
        if self.accepts_excess:
            return orjson.dumps(("excess", 1, self.tree, self.request_id))
        return orjson.dumps(("reconciliation", 1, self.tree, self.request_id, self.usage and stored_usage(self.usage)))
