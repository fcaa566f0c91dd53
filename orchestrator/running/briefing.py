"""Decides when a session is briefed from its agent's sources."""

from dataclasses import replace
from hashlib import sha256

from actors.context.briefing import Briefing, Section
from actors.context.transcript import Transcript
from actors.messages import Prompt
from orchestrator import log
from orchestrator.running.toolbox import ResolvedAgent
from orchestrator.sources.gather import gather, retry
from orchestrator.sources.memory import Memory


async def brief(
    resolved: ResolvedAgent,
    allowance_id: str | None,
    transcript: Transcript,
    prompt: Prompt | None,
    window_tokens: int,
    gathered: Briefing | None = None,
) -> Briefing | None:
    """A new briefing, unless the recorded one came from the same sources. Keeping it keeps the cache warm.

    Sources that failed are tried again, and the briefing changes only if one of them loads. A fan-out has `gathered`
    one for all its forks.
    """
    sources = [source.within(allowance_id) if isinstance(source, Memory) else source for source in resolved.sources]
    signature = sha256(ascii((tuple(sources), window_tokens)).encode()).hexdigest()[:32] if sources else ""
    recorded = transcript.briefing if transcript.briefing.signature == signature else None
    if recorded and not recorded.failures:
        return None
    # Rank notes and outlines by the first prompt, which forks share, so that they also share a cached prefix.
    topic = first.text if (first := transcript.first_prompt or prompt) else ""
    if gathered and gathered.signature == signature:
        briefing = gathered
    elif recorded:
        briefing = replace(recorded, sections=await retry(sources, recorded.sections, topic))
    else:
        notes = next((source.place for source in sources if isinstance(source, Memory)), None)
        briefing = Briefing(
            signature, await gather(sources, topic, window_tokens), notes, transcript.briefing.instructions
        )
        if prompt:  # A report has none, and shows these itself.
            _warn_of_instructions(resolved, briefing)
    return None if recorded and briefing.failures >= recorded.failures else briefing


def failed_to_load(section: Section) -> list[str]:
    """What a section left out that its author expects to be there. Other sources than these are samples by design."""
    if section.source in ("instructions", "skills") and section.left_out:
        from orchestrator.sources.instructions import REPLACED
        from orchestrator.sources.skill_files import HARMLESS

        return [line for line in section.left_out if not any(mark in line for mark in (REPLACED, *HARMLESS))]
    return list(section.left_out) if section.held_bytes else []


def _warn_of_instructions(resolved: ResolvedAgent, briefing: Briefing) -> None:
    sections = [each for each in briefing.sections if each.source == "instructions" and not each.held_bytes]
    lost = [line for section in sections for line in failed_to_load(section)]
    if lost and lost[0] not in resolved.warned:
        resolved.warned.add(lost[0])
        log.warn("instructions_left_out", first=lost[0], count=len(lost), see="orchestrator context")
