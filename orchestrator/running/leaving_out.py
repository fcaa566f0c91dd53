"""Files that can't be sent. A refused request is tried without them, so that no session is stuck.

They leave the conversation only if that try is answered, which shows that they were the cause. Those of the user's
newest prompt are never left out: the user is told instead, and the next prompt can go without them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from actors.context.history import History, newest_first
from actors.context.transcript import LeftOut
from actors.errors import UsageError
from actors.messages import Document, File, Image, Message, Prompt, Reply, ToolResults, files_in, label_of
from orchestrator.result import Stopped
from orchestrator.running.run import Run
from orchestrator.running.stops import RequestRefused
from orchestrator.running.target import Target

_MAX_QUOTED_CHARACTERS = 300
_NAMED_FILES = 5
_MAX_TRIED_ALONE = 6
_LEAST_ANSWER_TOKENS = 1_024
GO_WITHOUT = "To go on without the prompt's files, send another prompt."


@dataclass(frozen=True, slots=True)
class _Placed:
    """A file, and where it is: `back` messages before the newest, and at `index` among that message's files."""

    file: File
    message: Message
    back: int
    index: int
    is_unread: bool
    is_the_users_newest: bool


class LeavingOut:
    """The choice of the files that one turn's request goes without.

    Each is kept with its reason, by its identity, since a compaction may move it. `_unfit` are those that can't be
    sent, and `_suspects` those that the provider may have refused.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._unfit: dict[int, tuple[File, str]] = {}
        self._suspects: dict[int, tuple[File, str]] = {}
        self._tries: Iterator[list[_Placed]] | None = None

    def history(self) -> History | None:
        """What to send. The choice is stored first, so that it takes effect in the same commit as the reply."""
        transcript, chosen = self._run.transcript, self._suspects | self._unfit
        going = (each for each in self._placed() if id(each.file) in chosen) if chosen else ()
        files = tuple((each.back, each.index, chosen[id(each.file)][1]) for each in going)
        if files != transcript.leaving_out:
            self._run.add(LeftOut(files))
        return transcript.shortened or transcript.history

    def warnings(self) -> list[str]:
        labels: dict[str, list[str]] = {}
        for file, reason in (self._suspects | self._unfit).values():
            labels.setdefault(reason, []).append(label_of(file))
        return [
            f"Left out of the conversation: {', '.join(names[:_NAMED_FILES])}{', ...' * (len(names) > _NAMED_FILES)}. "
            + reason
            for reason, names in labels.items()
        ]

    def files_fill_the_window(self, target: Target) -> bool:
        """Whether an overflow is the fault of a tool's new files, so that no summary should be bought for it."""
        last = self._run.transcript.last_metered
        has_new = any(each.is_unread and not each.is_the_users_newest for each in self._not_unfit())
        return has_new and (not (last and last.usage) or last.usage.total_tokens < target.window_tokens // 4)

    async def choose(self, target: Target, refusal: Stopped | UsageError) -> bool:
        """Picks other files to go without. False if there are none that may have caused the `refusal`."""
        if not (placed := self._not_unfit()):
            return False
        if isinstance(refusal, RequestRefused):
            return self._choose_suspects(placed, refusal)
        unfit, reason = await self._find_unfit(placed, target, refusal)
        if going := [each for each in unfit if not each.is_the_users_newest]:
            self._unfit |= {id(each.file): (each.file, reason) for each in going}
        elif unfit and isinstance(refusal, UsageError):  # It is this prompt's fault alone, so its siblings go on.
            raise Stopped("failed", "unsupported_file", f"{refusal} {GO_WITHOUT}") from None
        elif unfit and isinstance(refusal, Stopped) and refusal.reason != "max_usd":
            refusal.message = f"{refusal.message}\n{GO_WITHOUT}"
        return bool(going)

    def _choose_suspects(self, placed: list[_Placed], refusal: RequestRefused) -> bool:
        if self._run.streamed:  # The model had begun to answer, so it took the files.
            return False
        self._tries = self._tries or _tries([each for each in placed if not each.is_the_users_newest], refusal)
        if going := next(self._tries, None):
            reason = f"The request with it was refused. {(refusal.message or '')[:_MAX_QUOTED_CHARACTERS]}"
            self._suspects = {id(each.file): (each.file, reason) for each in going}
        elif any(each.is_the_users_newest for each in placed):
            refusal.message = f"{refusal.message}\n{GO_WITHOUT}"
        return bool(going)

    async def _find_unfit(
        self, placed: list[_Placed], target: Target, refusal: Stopped | UsageError
    ) -> tuple[list[_Placed], str]:
        """The files that one of our own checks may have refused, and what the model is told of them."""
        if isinstance(refusal, UsageError):
            return [each for each in placed if not _is_encodable(target, each)], "This model can't take it."
        unread = [each for each in placed if each.is_unread]
        match refusal.reason:
            case "context_overflow":
                return unread, "It doesn't fit the context window."
            case "unpriced_usage" if target.terms and target.terms.image_tokens is None:
                images = [each for each in placed if isinstance(each.file, Image)]
                return images, "The model's rate card has no bound for an image."
            case "max_usd" if await _affords_the_rest(self._run, target):
                documents = [each for each in unread if isinstance(each.file, Document)]
                return documents, "Too little of the budget is left to cover what it could cost."
        return [], ""

    def _not_unfit(self) -> list[_Placed]:
        return [each for each in self._placed() if id(each.file) not in self._unfit]

    def _placed(self) -> Iterator[_Placed]:
        transcript, is_unread = self._run.transcript, True
        for back, node in enumerate(newest_first(transcript.history)):
            message = node.message
            is_unread = is_unread and not isinstance(message, Reply)
            is_newest = message is transcript.last_prompt and transcript.is_unanswered
            for index, file in enumerate(files_in(message)):
                yield _Placed(file, message, back, index, is_unread, is_newest)


async def has_unaffordable_document(run: Run, target: Target, results: Message) -> bool:
    """Whether the `results` have a PDF, and the run has the money to go on without it."""
    return any(isinstance(file, Document) for file in files_in(results)) and await _affords_the_rest(run, target)


def _tries(placed: list[_Placed], refusal: RequestRefused) -> Iterator[list[_Placed]]:
    """The files to go without, fewest first. Those that were read can be the cause too, as after a change of model."""
    unread = [each for each in placed if each.is_unread]
    if refusal.was_free and 1 < len(unread) <= _MAX_TRIED_ALONE:
        yield from ([each] for each in unread)
    if unread:
        yield unread
    for kind in (Document, Image) if refusal.was_free else ():
        more = [each for each in placed if each.is_unread or isinstance(each.file, kind)]
        if len(unread) < len(more) < len(placed):
            yield more
    if len(unread) < len(placed):
        yield placed


def _is_encodable(target: Target, placed: _Placed) -> bool:
    message = placed.message
    try:
        if isinstance(message, ToolResults):
            target.provider.encode_message(ToolResults((message.results[0].with_parts([placed.file]),)))
        else:
            target.provider.encode_message(Prompt([placed.file]))
    except UsageError:
        return False
    return True


async def _affords_the_rest(run: Run, target: Target) -> bool:
    """A run that is out of money anyway keeps its files, for when it goes on under a new ceiling."""
    last, ceilings = run.transcript.last_metered, (await run.budget.report()).statement.ceilings
    if not (target.terms and ceilings):
        return False
    tokens = last.usage.total_tokens if last and last.usage else 0
    search = target.model.settings.web_search
    terms = target.terms.for_searches(search.max_uses) if search else target.terms
    needed = terms.worst_case_microusd(tokens, min(target.max_output_tokens, _LEAST_ANSWER_TOKENS))
    return all(needed <= ceiling.room_microusd for ceiling in ceilings)
