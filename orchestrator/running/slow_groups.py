"""Saying why a fan-out or a job was slow, when that is because its holds were far larger than its replies."""

from actors.budget.policy import RunGroup
from orchestrator import log

_WORTH_SAYING_SECONDS = 0.25


def say_if_it_waited(group: RunGroup, name: str) -> None:
    """Call once, when this process has no more of the group's work to do."""
    waited, longest = group.waited_seconds, group.longest_reply_tokens
    if waited > max(group.answered_seconds, _WORTH_SAYING_SECONDS) and longest < group.max_output_tokens:
        log.warn(
            "group_waited",
            group=name,
            waited_percent=int(100 * waited / (waited + group.answered_seconds)),
            max_output_tokens=group.max_output_tokens,
            longest_reply_tokens=longest,
            advice=f"Most of its time went on waiting for room under a ceiling. An output cap of {longest:,} tokens "
            "would have fitted every reply. A lower max_output_tokens (--max-output-tokens) lets more run at once.",
        )
