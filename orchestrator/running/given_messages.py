"""One message that a caller gave, in our form or that of Chat Completions, as items of a transcript.

Only what was said is read. Usage, digests and a provider's own blocks are evidence when a provider sends them, and a
caller could have written anything there.
"""

from collections.abc import Sequence
from typing import get_args

import orjson

from actors.errors import UsageError
from actors.messages import (
    TIERS,
    Citation,
    Part,
    Prompt,
    Reply,
    Search,
    Stop,
    Tier,
    ToolCall,
    ToolResult,
    files_of,
    lowest,
    text_and_parts,
    text_of,
)
from orchestrator.running.given_content import Fields, brief_repr, fields_of, list_in, parts_in, text_in

GivenItem = Prompt | Reply | ToolResult

MAX_CALLS = 1_000
SYSTEM_LABEL = "[A system message from earlier in this conversation]"

_ROLES = "user, assistant, tool, function, system or developer"


def read_message(message: object, trust: Tier, instructions: str) -> Sequence[GivenItem]:
    """Convert a given message to items, with no tier above `trust`. A system message that repeats the agent's
    `instructions` gives none."""
    given = fields_of(message, "A message")
    if "role" in given:
        return _chat_completions(given, trust, instructions)
    match given.get("kind"):
        case "prompt":
            return _prompt(_our_parts(given), _tier(given, trust), automatic=given.get("automatic") is True)
        case "reply":
            return [_our_reply(given, trust)]
        case "tool_results":
            return [_our_result(fields_of(each, "A result"), trust) for each in list_in(given, "results")]
        case "tool_result":
            return [_our_result(given, trust)]
    if "choices" in given or "finish_reason" in given:
        raise UsageError("This is a response, which has a message in it. Give response.choices[0].message.")
    raise UsageError('It has no "role". Give Chat Completions messages, or those of session.messages() with "kind".')


def _chat_completions(given: Fields, trust: Tier, instructions: str) -> Sequence[GivenItem]:
    role = text_in(given, "role").strip().lower()
    if role not in ("user", "assistant", "tool", "function", "system", "developer"):
        raise UsageError(f"Its role is {brief_repr(given['role'])}. Give one of {_ROLES}.")
    # Only an assistant's may be left out. Otherwise, this is another format, whose text would be lost unseen.
    if "content" not in given and (role != "assistant" or "text" in given or "parts" in given):
        raise UsageError('It has no "content". Give text, null or a list of parts.')
    parts = parts_in(given, "content")
    match role:
        case "user":
            return _prompt(parts, trust, automatic=False)
        case "assistant":
            return [_assistant(given, parts, trust)]
        case "tool" | "function":
            call_id, tier = _id_in(given, "tool_call_id"), lowest(trust, "workspace")
            return [ToolResult(call_id, text_in(given, "name"), parts or "", given.get("is_error") is True, tier)]
    if not files_of(parts) and text_of(parts).strip() in ("", instructions.strip()):
        return []
    return _prompt((SYSTEM_LABEL, *parts), trust, automatic=True)


def _prompt(parts: tuple[Part, ...], tier: Tier, *, automatic: bool) -> list[Prompt]:
    """A list of one prompt made from the parts, or of none if they are empty, which providers refuse."""
    if files_of(parts):
        return [Prompt(parts, tier=tier, automatic=automatic)]
    return [Prompt(text, tier=tier, automatic=automatic)] if (text := text_of(parts)).strip() else []


def _assistant(given: Fields, parts: tuple[Part, ...], trust: Tier) -> Reply:
    if files_of(parts):
        raise UsageError("An assistant's message has an image or a file, which no provider takes. Leave that out.")
    calls = [_call(fields_of(each, "A tool call")) for each in _calls_in(given, "tool_calls")]
    # Some servers put a blank one in every reply.
    if given.get("function_call") and any((older := fields_of(given["function_call"], '"function_call"')).values()):
        calls.append(_named_call("", older))
    refusal = text_in(given, "refusal")
    spoken = text_in(fields_of(given["audio"], '"audio"'), "transcript") if given.get("audio") and not parts else ""
    text = text_of(filter(None, (*parts, spoken, refusal)))
    return Reply(text, tuple(calls), "refusal" if refusal and not calls else "end", tier=trust)


def _call(given: Fields) -> ToolCall:
    if given.get("type") == "custom":
        custom = fields_of(given.get("custom"), 'A tool call\'s "custom"')
        return _named_call(_id_in(given, "id"), {**custom, "arguments": {"input": text_in(custom, "input")}})
    return _named_call(_id_in(given, "id"), fields_of(given.get("function"), 'A tool call\'s "function"'))


def _named_call(call_id: str, given: Fields) -> ToolCall:
    if given.get("name") is None:  # An empty one is a model's own mistake, which is part of the conversation.
        raise UsageError('A tool call has no "name". Give it the tool\'s.')
    name = text_in(given, "name")
    if not isinstance(arguments := given.get("arguments"), dict):
        return ToolCall(call_id, name, text_in(given, "arguments") or "{}")
    try:
        return ToolCall(call_id, name, orjson.dumps(arguments).decode())
    except TypeError:
        raise UsageError('A tool call\'s "arguments" are not plain JSON. Give them as JSON text.') from None


def _calls_in(given: Fields, name: str) -> Sequence[object]:
    if len(calls := list_in(given, name)) > MAX_CALLS:
        raise UsageError(f"It has more than {MAX_CALLS:,} tool calls. Split it into several messages.")
    return calls


def _id_in(given: Fields, name: str) -> str:
    """Read a call's id as text. Some local servers number their calls."""
    return str(value) if isinstance(value := given.get(name), int) and abs(value) < 2**64 else text_in(given, name)


def _our_parts(given: Fields) -> tuple[Part, ...]:
    """The parts of a message in our own format. An edited `text` replaces the old text, and the files stay."""
    if "text" not in given:
        raise UsageError('It has no "text". Give the message whole, as session.messages() gave it.')
    parts = parts_in(given, "content") or parts_in(given, "images")
    text, parts = text_and_parts(text_in(given, "text"), parts)
    return parts or (text,)


def _our_reply(given: Fields, trust: Tier) -> Reply:
    listed = [fields_of(each, "A tool call") for each in _calls_in(given, "calls")]
    calls = tuple(_named_call(_id_in(call, "id"), call) for call in listed)
    if (stop := given.get("stop", "end")) not in get_args(Stop):
        raise UsageError(f'"stop" must be one of {", ".join(get_args(Stop))}. Got {brief_repr(stop)}.')
    searches = [fields_of(each, "A search") for each in list_in(given, "searches")]
    citations = [fields_of(each, "A citation") for each in list_in(given, "citations")]
    return Reply(
        text_of(_our_parts(given)),
        calls,
        "end" if calls else stop,
        tier="untrusted" if searches or citations else _tier(given, trust),
        searches=tuple(
            Search(text_in(each, "query"), tuple(text_in({"urls": url}, "urls") for url in list_in(each, "urls")))
            for each in searches
        ),
        citations=tuple(
            Citation(text_in(each, "url"), text_in(each, "title"), text_in(each, "cited_text")) for each in citations
        ),
    )


def _our_result(given: Fields, trust: Tier) -> ToolResult:
    # A pinned result keeps a skill or a handoff in force, which is not for a stranger to decide.
    is_error, pinned = given.get("is_error") is True, given.get("pinned") is True and trust != "untrusted"
    tier = _tier(given, trust, default="workspace")
    return ToolResult(_id_in(given, "call_id"), text_in(given, "name"), _our_parts(given), is_error, tier, pinned)


def _tier(given: Fields, trust: Tier, default: Tier = "operator") -> Tier:
    if (tier := given.get("tier", default)) not in TIERS:
        raise UsageError(f'"tier" must be one of {", ".join(TIERS)}. Got {brief_repr(tier)}.')
    return lowest(tier, trust)
