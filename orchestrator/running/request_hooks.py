"""A request as hooks see it before it is encoded, when they may change it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from actors.context.assembly import Preamble
from actors.context.estimate import calibrate
from actors.context.history import History, extend, messages_of, newest_first
from actors.errors import CallerFault
from actors.messages import Message, Prompt, Reply, Tier, ToolResults, ToolSpec, clean_text, lowest
from orchestrator.agent import Model
from orchestrator.hooks import ModelRequest
from orchestrator.running.hooks import Hooks
from orchestrator.running.question import Question
from orchestrator.running.run import Run
from orchestrator.settings import ModelSettings


@dataclass(frozen=True, slots=True)
class Draft:
    """What a request is made from. `tier` is the lowest of the messages that hooks gave it."""

    preamble: Preamble
    history: History
    model: Model
    tier: Tier = "operator"


class RequestChanges:
    """The caller of a run's `before_request` hooks.

    They are asked once for a request, however often it is sized or tried. What they leave as it was keeps its objects,
    and so its encoded bytes.
    """

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self._run = run
        self._hooks = hooks
        self._given: Draft | None = None
        self._changed: Draft | None = None

    async def applied_to_question(self, question: Question, model: Model) -> tuple[Question, Model]:
        given = Draft(question.preamble, question.history, model)
        draft = await self.applied_to(given, aside=question.aside)
        offered = {each.name for each in draft.preamble.tools}
        hidden = tuple(each.name for each in given.preamble.tools if each.name not in offered)
        above = question.compact_above_tokens
        # Compaction can't remove what hooks add, so that alone must not ask for it again and again.
        own = calibrate(given.preamble.guess + given.history.guess, self._run.transcript.last_metered)
        above = above if above is not None and own.tokens > above else None
        changed = Question(draft.preamble, draft.history, question.as_item, question.aside, above, draft.tier, hidden)
        return changed, draft.model

    async def applied_to(self, draft: Draft, *, aside: bool) -> Draft:
        if draft == self._given and self._changed:
            return self._changed
        preamble = draft.preamble
        opening = (Prompt(preamble.opening, tier="untrusted", automatic=True),) if preamble.opening else ()
        request = ModelRequest(
            model=draft.model.name,
            instructions=preamble.system,
            messages=(*opening, *messages_of(draft.history)),
            tools=preamble.tools,
            settings=draft.model.settings,
            purpose="compaction" if aside else "turn",
        )
        wanted: ModelRequest = await self._hooks.decide("before_request", self._run.context, request)
        try:
            changed = draft if wanted is request else self._redrafted(draft, request, wanted)
        except (AttributeError, TypeError, ValueError) as error:
            raise CallerFault(
                "A before_request hook gave a message or a tool with a field of the wrong kind."
            ) from error
        self._given, self._changed = draft, changed
        return changed

    def _redrafted(self, draft: Draft, request: ModelRequest, wanted: ModelRequest) -> Draft:
        _check(wanted)
        last = self._changed or draft
        history, opening, tier = draft.history, draft.preamble.opening, draft.tier
        if tuple(wanted.messages) != request.messages:
            history, opening = _sharing_prefix(_as_sent(wanted.messages, request.messages), last.history), ""
            tier = lowest(*map(_tier_of, wanted.messages))
        head = (clean_text(wanted.instructions), opening, tuple(wanted.tools))
        known = (each for each in (draft.preamble, last.preamble) if (each.system, each.opening, each.tools) == head)
        return Draft(next(known, None) or Preamble(*head), history, self._model(draft.model, wanted), tier)

    def _model(self, model: Model, wanted: ModelRequest) -> Model:
        if wanted.model != model.name:  # With the endpoint and the key that the agent has for it.
            agent = self._run.agent
            model = next((each for each in agent.models if each.name == wanted.model), agent.related(wanted.model))
        return replace(model, settings=wanted.settings)


def _as_sent(wanted: Sequence[Message], given: Sequence[Message]) -> list[Message]:
    """A hook's messages, ready to send. An edited reply loses its `native` form, which would send the old text."""
    unchanged = set(map(id, given))
    as_written = {(each.native, each.text) for each in given if isinstance(each, Reply)}

    def cleaned(message: Message) -> Message:
        if isinstance(message, ToolResults):
            return ToolResults(tuple(replace(each, text=clean_text(each.text)) for each in message.results))
        if isinstance(message, Reply) and (message.native, message.text) not in as_written:
            message = replace(message, native="")
        return replace(message, text=clean_text(message.text))

    return [each if id(each) in unchanged else cleaned(each) for each in wanted]


def _tier_of(message: Message) -> Tier:
    return lowest(*(each.tier for each in message.results)) if isinstance(message, ToolResults) else message.tier


def _sharing_prefix(messages: Sequence[Message], earlier: History) -> History:
    shared, length = None, 0
    for node, message in zip(reversed(list(newest_first(earlier))), messages, strict=False):
        if node.message is not message and node.message != message:
            break
        shared, length = node, length + 1
    history = extend(shared, messages[length:])
    assert history
    return history


def _check(request: ModelRequest) -> None:
    """Refuse a hook's malformed request. A provider would too, and might bill nothing, or close the ceiling."""
    problem, messages = None, request.messages
    if not (isinstance(request.model, str) and isinstance(request.instructions, str)):
        problem = "a model or instructions that are not text"
    elif not isinstance(request.settings, ModelSettings):
        problem = "settings that are not a ModelSettings"
    elif not _is_list_of(request.tools, ToolSpec):
        problem = "tools that are not a list of those in request.tools"
    elif not (messages and _is_list_of(messages, Prompt, Reply, ToolResults)):
        problem = "messages that are not a list of one or more Prompt, Reply and ToolResults"
    else:
        for before, message in zip((None, *messages), (*messages, None), strict=True):
            calls = [call.id for call in before.calls] if isinstance(before, Reply) else []
            if calls != ([each.call_id for each in message.results] if isinstance(message, ToolResults) else []):
                problem = "messages that part a tool call from its result"
    if problem:
        raise CallerFault(f"A before_request hook gave {problem}.")


def _is_list_of(values: object, *kinds: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kinds) for value in values)
