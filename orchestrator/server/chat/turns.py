"""A chat's turns, and what a request means for them. The client's messages only say which turn it speaks of."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from actors.messages import Prompt
from orchestrator.record.run_rows import ChatRun, ChatTurn
from orchestrator.server.chat.endings import Ending
from orchestrator.server.chat.posts import Post
from orchestrator.server.refusals import Refusal


@dataclass(frozen=True, slots=True)
class Turn:
    """A prompt and its answer, with the ids that pages know them by. `run` is the last that wrote the answer.

    A turn that was taken through the session's own endpoints has no `run`.
    """

    prompt_index: int
    prompt: Prompt
    prompt_id: str
    answer_id: str
    run: ChatRun | None


@dataclass(frozen=True, slots=True)
class Follow:
    """The request is answered by a run that there is already."""

    run: ChatRun


@dataclass(frozen=True, slots=True)
class Ask:
    """The request has a prompt, which follows the last turn or takes the place of an earlier one."""

    replaces: Turn | None = None


@dataclass(frozen=True, slots=True)
class Regenerate:
    """The request wants another answer to a turn's prompt."""

    turn: Turn


@dataclass(frozen=True, slots=True)
class GoOn:
    """The request wants the last answer continued, as after an approval."""

    turn: Turn


def turns_of(runs: Sequence[ChatRun], prompts: dict[int, Prompt]) -> list[Turn]:
    """The chat's current turns. A run replaces all from its own prompt on. `prompts` are those of the newest run's
    session, by their index."""
    standing: list[ChatRun] = []
    for run in runs:
        while standing and standing[-1].turn.prompt_index >= run.turn.prompt_index:
            standing.pop()
        standing.append(run)
    by_index = {run.turn.prompt_index: run for run in standing}
    return [
        Turn(index, prompt, found.turn.prompt_id, found.turn.answer_id, found)
        if (found := by_index.get(index))
        else Turn(index, prompt, f"prompt_{index}", f"answer_{index}", None)
        for index, prompt in prompts.items()
    ]


def text_digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def follows_last(post: Post, turns: Sequence[Turn]) -> bool:
    """Whether the post continues the last of these turns. Earlier turns then can't change what it means."""
    if not turns or post.regenerates:
        return False
    if post.last.role == "assistant":
        return True
    *earlier, own = post.message_ids
    return post.message_id is None and own not in earlier and not _ids(turns[-1]).isdisjoint(earlier[-1:])


def meaning_of(post: Post, runs: Sequence[ChatRun], turns: Sequence[Turn]) -> Follow | Ask | Regenerate | GoOn:
    newest, last = runs[-1] if runs else None, post.last
    running = newest if newest and Ending.of(newest.row).outcome is None else None
    # Asking twice for another answer sends the same request twice, unless it names the answer to replace.
    may_be_new = post.regenerates and post.message_id in (None, last.id) and not running
    if newest and newest.turn.request_digest == post.digest and not may_be_new:
        return Follow(newest)
    if last.role == "assistant":
        if post.regenerates or not turns or {last.id, post.message_id or last.id} != {turns[-1].answer_id}:
            raise _changed()
        return GoOn(turns[-1])
    turn = next((each for each in reversed(turns) if each.prompt_id == last.id), None)
    if turn and (post.regenerates or post.message_id is None):
        sent_digest = turn.run and turn.run.turn.text_digest  # A hook may have changed what is stored.
        if last.text != turn.prompt.text and text_digest(last.text) != sent_digest:
            raise _changed()
        if not post.regenerates:
            if turn.run is None:
                raise _changed()
            return Follow(turn.run)
    if running:
        if post.regenerates and last.id == running.turn.prompt_id:  # As a page does to retry after a cut stream.
            return Follow(running)
        raise Refusal(409, "session_busy", "The chat is still answering. Wait for that answer, or stop it.")
    if turn:
        return Regenerate(turn) if post.regenerates else Ask(turn)
    _check_view(post, runs, turns)
    return Ask()


def _check_view(post: Post, runs: Sequence[ChatRun], turns: Sequence[Turn]) -> None:
    """Refuse a prompt that doesn't follow the last turn, or the model would answer from messages its writer hasn't
    seen.

    Messages that the server never had, such as a page's own greeting, are passed over.
    """
    known = _ids(*turns, *(run.turn for run in runs))
    seen = next((each for each in reversed(post.message_ids) if each in known), None)
    # The newest run's prompt is in no turn if a hook refused it.
    if seen and seen not in _ids(*turns[-1:], *(run.turn for run in runs[-1:])):
        raise _changed()


def _ids(*turns: Turn | ChatTurn) -> set[str]:
    return {each for turn in turns for each in (turn.prompt_id, turn.answer_id)}


def _changed() -> Refusal:
    return Refusal(409, "chat_changed", "The chat is not as this page has it. Load it again, then repeat this.")
