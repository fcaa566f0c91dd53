"""Ways in which real servers differ from the providers that they imitate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from actors.errors import UsageError
from orchestrator.testing.prices import count_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Quirks:
    """How the simulated provider departs from a well-behaved one, on every request. The defaults don't."""

    tokenizer: Callable[[str], int] = count_tokens  # counts a piece of input
    kept_input_tokens: int | None = None  # a longer input is cut to this, with no error
    alternating_roles: bool = False  # a chat template refuses a history in which the two roles don't take turns
    thinking_in_text: Literal["tags", "closing_tag"] | None = None  # reasoning comes before the text, as a part of it
    repeats_calls: bool = False  # each call comes again, whole, after it was streamed
    filler: bool = False  # events with no meaning come between the others
    errors_in_stream: bool = False  # a refusal comes under HTTP 200, as the stream's only event

    def __post_init__(self) -> None:
        if not callable(self.tokenizer):
            raise UsageError("tokenizer must be a function from text to its number of tokens, such as len.")
        if (kept := self.kept_input_tokens) is not None and not (type(kept) is int and kept > 0):
            raise UsageError("kept_input_tokens must be a whole number above 0, such as 4096.")
        if self.thinking_in_text not in (None, "tags", "closing_tag"):
            raise UsageError("thinking_in_text must be 'tags', 'closing_tag' or None.")


NO_QUIRKS = Quirks()
