"""What a model is asked, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from actors.budget.admission import Shortfall
from actors.context.assembly import Preamble
from actors.context.history import History
from actors.context.transcript import TranscriptItem
from actors.messages import Reply, Tier, lowest
from orchestrator.result import Stopped


def _whole(reply: Reply) -> Reply:
    return reply


@dataclass(frozen=True, slots=True)
class Question:
    """What a model is to be asked.

    `as_item` gives what the transcript keeps of the reply. An `aside` is not part of the conversation. The reply
    is trusted no more than `tier`, and can't call the `hidden_tools`.
    """

    preamble: Preamble
    history: History
    as_item: Callable[[Reply], TranscriptItem | None] = _whole
    aside: bool = False
    compact_above_tokens: int | None = None
    tier: Tier = "operator"
    hidden_tools: tuple[str, ...] = ()

    def item_for(self, reply: Reply) -> TranscriptItem | None:
        return self.as_item(self.marked(reply))

    def marked(self, reply: Reply) -> Reply:
        """The reply with this question's tier and hidden tools, which are recorded so that they hold in any later
        run."""
        if self.tier == "operator" and not self.hidden_tools:
            return reply
        return replace(reply, tier=lowest(self.tier, reply.tier), hidden_tools=self.hidden_tools if reply.calls else ())


@dataclass(frozen=True, slots=True)
class Answered:
    """A whole reply, and what its request did to the ceilings.

    `shortfall` is set if a ceiling lowered its cap, and `closed` if it closed one.
    """

    reply: Reply
    shortfall: Shortfall | None
    closed: Stopped | None
