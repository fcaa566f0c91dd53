"""When a session is briefed from its agent's sources."""

from hashlib import sha256

from actors.context.briefing import Briefing
from actors.context.transcript import Transcript
from actors.messages import Prompt
from orchestrator.sources.gather import gather
from orchestrator.tools.toolbox import Kit


async def brief(
    kit: Kit, transcript: Transcript, prompt: Prompt | None, window_tokens: int, gathered: Briefing | None = None
) -> Briefing | None:
    """A new briefing, unless the recorded one came from the same sources. Keeping it keeps the cache warm.

    A fan-out has `gathered` one for all its forks.
    """
    signature = sha256(ascii((kit.sources, window_tokens)).encode()).hexdigest()[:32] if kit.sources else ""
    if signature == transcript.briefing.signature:
        return None
    if gathered and gathered.signature == signature:
        return gathered
    # By the first prompt, which forks share: each one's own would rank notes and outlines into a prefix of its own.
    topic = transcript.first_prompt or prompt
    return Briefing(signature, await gather(kit.sources, topic.text if topic else "", window_tokens))
