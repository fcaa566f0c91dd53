"""Ways in which real servers differ from the providers that they imitate."""

from collections.abc import Callable
from dataclasses import dataclass

from actors.errors import UsageError
from orchestrator.testing.prices import count_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Quirks:
    """How the simulated provider departs from a well-behaved one, on every request. The defaults don't."""

    tokenizer: Callable[[str], int] = count_tokens  # counts a piece of input
    kept_input_tokens: int | None = None  # a longer input is cut to this, with no error

    def __post_init__(self) -> None:
        if not callable(self.tokenizer):
            raise UsageError("tokenizer must be a function from text to its number of tokens, such as len.")
        if (kept := self.kept_input_tokens) is not None and not (type(kept) is int and kept > 0):
            raise UsageError("kept_input_tokens must be a whole number above 0, such as 4096.")


NO_QUIRKS = Quirks()
