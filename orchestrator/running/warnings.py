"""What a run's result says that it went on without. Each is read from the transcript, so a repeated run says it too."""

from collections.abc import Iterator

from actors.context.briefing import Section
from actors.context.estimate import count_words
from actors.context.history import History, newest_first
from actors.context.transcript import Transcript
from actors.messages import ToolResults
from orchestrator.running.briefing import failed_to_load
from orchestrator.running.toolbox import ResolvedAgent

# A smaller shortfall is within what tokenizers and chat templates differ by.
_MARGIN_TOKENS = 256


def warnings_of(resolved: ResolvedAgent, transcript: Transcript) -> Iterator[str]:
    yield from resolved.warnings
    yield from filter(None, map(_unloaded, transcript.briefing.sections))
    if warning := _truncated(resolved, transcript):
        yield warning


def _unloaded(section: Section) -> str | None:
    if not (lines := failed_to_load(section)):
        return None
    more = f" (and {len(lines) - 1:,} more)" if len(lines) > 1 else ""
    return f"Not all of the {section.source} source loaded: {lines[0].rstrip('.')}{more}. See: orchestrator context"


def _truncated(resolved: ResolvedAgent, transcript: Transcript) -> str | None:
    """A warning if the server seems to have dropped input that didn't fit its window. Only its token count shows it."""
    reply = transcript.last_metered
    if reply is None or reply.usage is None:
        return None
    counted = reply.usage.all_input_tokens
    if counted + _MARGIN_TOKENS > reply.request_guess * 3 // 4:  # Spares the usual run a pass over its history.
        return None
    sent = next((node.before for node in newest_first(transcript.history) if node.message is reply), None)
    preamble = resolved.preamble(transcript.briefing)
    words = sum(map(count_words, (preamble.system, preamble.opening, *_texts(sent))))
    if counted + _MARGIN_TOKENS > words * 9 // 10:
        return None
    return (
        f"The provider counted {counted:,} input tokens, far less than the {words:,} words that were sent, so the "
        "model may have seen only a part. Raise the server's context length (in Ollama, OLLAMA_CONTEXT_LENGTH), and "
        "set context_window (--context-window) to the same, so that a long history is compacted."
    )


def _texts(history: History | None) -> Iterator[str]:
    for node in newest_first(history):
        if isinstance(node.message, ToolResults):
            yield from (result.text for result in node.message.results)
        else:
            yield node.message.text
