"""Loading every source of a briefing within its own ceilings and a share of the window."""

import inspect
import traceback
from collections.abc import Sequence
from pathlib import PurePath

from actors.context.briefing import Passage, Section
from actors.errors import OrchestratorError, UsageError
from actors.messages import TIERS, clean_text
from actors.ports import Source, SourceQuery
from orchestrator import log
from orchestrator.sources.room import Room, check_ceilings, one_line, size
from orchestrator.task_groups import is_fault

_BYTES_PER_TOKEN = 3  # Low for prose and about right for code, so the share is seldom passed.
_WINDOW_SHARES = 4
_SKILLS_SHARES = 4
_HEADING_BYTES = 128  # Set aside while a source loads, since its heading isn't known until then.
_MAX_LEFT_OUT_LINES = 100
_MAX_LINE_CHARACTERS = 500


def check_source(source: Source) -> None:
    """A mistake in a source's class would fail every time, so it is refused before a session begins."""
    name = getattr(source, "name", None)
    if isinstance(source, type):
        raise UsageError(f"The source {source.__name__} is a class. Give an instance: {source.__name__}(...).")
    if not isinstance(name, str):
        raise UsageError(f"The source {type(source).__name__} needs a name, as a string.")
    check_ceilings(name, **{each: getattr(source, each, None) for each in ("max_bytes", "max_entries")})
    if not any(map(inspect.iscoroutinefunction, (source.load, inspect.unwrap(source.load)))):
        raise UsageError(f"load of the {name} source must be async. Write: async def load(self, query).")


async def gather(sources: Sequence[Source], prompt: str, window_tokens: int) -> tuple[Section, ...]:
    """One section for each source, in the order given. Together they take at most about a quarter of the window.

    Instructions have first claim, on all but a little for skills. The others share the rest evenly, and room that one
    leaves passes to the next.
    """
    room_bytes = window_tokens * _BYTES_PER_TOKEN // _WINDOW_SHARES
    prompt = clean_text(prompt)
    claims = sorted(enumerate(sources), key=lambda claim: (claim[1].name != "instructions", claim[1].max_bytes))
    # A model can't ask for a skill that it never saw, so long instructions must not crowd the list out.
    kept_back: dict[int, int] = {}
    if sum(source.max_bytes for source in sources) > room_bytes:
        for position, source in claims:
            if source.name == "skills":
                kept_back[position] = _size(await _load(source, prompt, room_bytes // _SKILLS_SHARES), _HEADING_BYTES)
                room_bytes -= kept_back[position]
    sections: dict[int, Section] = {}
    for position, source in claims:
        share = room_bytes if source.name == "instructions" else room_bytes // (len(claims) - len(sections))
        own = kept_back.get(position, 0)
        section = sections[position] = await _load(source, prompt, share + own)
        room_bytes += own - _size(section)
    return tuple(sections[position] for position in range(len(sources)))


async def retry(sources: Sequence[Source], sections: Sequence[Section], prompt: str) -> tuple[Section, ...]:
    """Load the sources that failed, each into the room held for it. The other sections stay as they are."""
    return tuple(
        [
            await _load(source, clean_text(prompt), section.held_bytes) if section.held_bytes else section
            for source, section in zip(sources, sections, strict=True)
        ]
    )


def _size(section: Section, least_heading_bytes: int = 0) -> int:
    heading_bytes = max(least_heading_bytes, _heading_size(section.heading))
    return heading_bytes + sum(map(size, section.passages)) if section.passages else section.held_bytes


async def _load(source: Source, prompt: str, share_bytes: int) -> Section:
    query = SourceQuery(prompt, max(0, min(source.max_bytes, share_bytes - _HEADING_BYTES)), source.max_entries)
    try:
        return _enforce(source.name, _checked(await source.load(query)), query)
    except BaseException as error:
        if not is_fault(error):
            raise
        name, cause = _line(source.name), _line(_describe(error))
        log.warn("source_failed", source=name, error=cause)
        held_bytes = query.max_bytes and query.max_bytes + _HEADING_BYTES
        return Section(name, "", (), (f"the source failed: {cause}",), held_bytes)


def _checked(section: object) -> Section:
    if (
        isinstance(section, Section)
        and all(isinstance(each, list | tuple) for each in (section.passages, section.left_out))
        and all(isinstance(each, Passage) and isinstance(each.text, str) for each in section.passages)
    ):
        return section
    raise UsageError("load must return Section(name, heading, (Passage(origin, text, tier), ...), (line, ...)).")


def _enforce(name: str, section: Section, query: SourceQuery) -> Section:
    heading = _line(section.heading)
    room = Room(query.max_bytes - max(0, _heading_size(heading) - _HEADING_BYTES), query.max_entries)
    passages = []
    for passage in section.passages:
        # A misspelt tier must not open the way into the system prompt.
        tier = passage.tier if passage.tier in TIERS else "untrusted"
        if kept := room.take(Passage(_line(passage.origin), clean_text(passage.text), tier)):
            passages.append(kept)
    left_out = [*section.left_out, *room.left_out]
    if len(left_out) > _MAX_LEFT_OUT_LINES:
        left_out[_MAX_LEFT_OUT_LINES:] = [f"and {len(left_out) - _MAX_LEFT_OUT_LINES:,} more"]
    return Section(_line(name), heading, tuple(passages), tuple(map(_line, left_out)))


def _describe(error: BaseException) -> str:
    if isinstance(error, OrchestratorError):
        return str(error)
    # This goes in the record, and another library's message may quote a key, so give the place instead.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {PurePath(frame.filename).name}:{frame.lineno}"


def _heading_size(heading: str) -> int:
    return len(f"# {heading}\n\n".encode())


def _line(text: str) -> str:
    return one_line(clean_text(text[:_MAX_LINE_CHARACTERS]))
