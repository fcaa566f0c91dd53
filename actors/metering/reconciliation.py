"""The operator's signed word on a lost request."""

from dataclasses import dataclass

import orjson

from actors.usage import Usage


@dataclass(frozen=True, slots=True)
class Reconciliation:
    """Attested `usage`, or with none a write-off at the request's bound."""

    tree: str
    request_id: str
    usage: Usage | None
    signature: str = ""

    def statement(self) -> bytes:
        """The bytes that the operator signs."""
        return orjson.dumps(("reconciliation", 1, self.tree, self.request_id, self.usage))
