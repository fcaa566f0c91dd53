"""When a session is briefed from its agent's sources."""

from hashlib import sha256

from actors.context.briefing import Briefing
from actors.context.transcript import Transcript
from actors.messages import Prompt
from orchestrator import log
from orchestrator.sources.gather import gather, retry
from orchestrator.tools.toolbox import Kit


async def brief(
    kit: Kit, transcript: Transcript, prompt: Prompt | None, window_tokens: int, gathered: Briefing | None = None
) -> Briefing | None:
    """A new briefing, unless the recorded one came from the same sources. Keeping it keeps the cache warm.

    Sources that failed are tried again, and the briefing changes only if one of them loads. A fan-out has `gathered`
    one for all its forks.
    """
    signature = sha256(ascii((kit.sources, window_tokens)).encode()).hexdigest()[:32] if kit.sources else ""
    recorded = transcript.briefing if transcript.briefing.signature == signature else None
    if recorded and not recorded.failures:
        return None
    # By the first prompt, which forks share: each one's own would rank notes and outlines into a prefix of its own.
    topic = first.text if (first := transcript.first_prompt or prompt) else ""
    if gathered and gathered.signature == signature:
        briefing = gathered
    elif recorded:
        briefing = Briefing(signature, await retry(kit.sources, recorded.sections, topic))
    else:
        briefing = Briefing(signature, await gather(kit.sources, topic, window_tokens))
        if prompt:  # A report has none, and shows these itself.
            _warn_of_instructions(kit, briefing)
    return None if recorded and briefing.failures >= recorded.failures else briefing


def _warn_of_instructions(kit: Kit, briefing: Briefing) -> None:
    """Other sources are samples by design, but whoever wrote instructions expects all of them to be followed."""
    from orchestrator.sources.instructions import REPLACED

    lost = [
        line
        for section in briefing.sections
        if section.source == "instructions" and not section.held_bytes
        for line in section.left_out
        if not line.endswith(REPLACED)
    ]
    if lost and lost[0] not in kit.warned:
        kit.warned.add(lost[0])
        log.warn("instructions_left_out", first=lost[0], count=len(lost), see="orchestrator context")
