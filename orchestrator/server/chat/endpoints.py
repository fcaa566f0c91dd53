"""The endpoints for chats. A function's docstring is its OpenAPI description."""

from dataclasses import dataclass
from typing import Any, Literal

from starlette.responses import Response

from actors.messages import Prompt
from orchestrator.record import files
from orchestrator.running.journal import load_messages
from orchestrator.server.chat.answering import decide_approvals, start_answer
from orchestrator.server.chat.chats import find_chat, read_chat
from orchestrator.server.chat.conversation import Conversation, as_written
from orchestrator.server.chat.endings import Ending
from orchestrator.server.chat.parts import prompt_parts, step_parts
from orchestrator.server.chat.posts import Post
from orchestrator.server.chat.stream import AnswerStream
from orchestrator.server.chat.turns import Follow, GoOn, Turn, follows_last, meaning_of
from orchestrator.server.following import wait_for_ending
from orchestrator.server.refusals import not_found
from orchestrator.server.request_context import RequestContext, json_response
from orchestrator.server.sessions import erase
from orchestrator.server.views import CostView


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """A `UIMessage` of the AI SDK. An answer's `metadata` says how its last run ended."""

    id: str
    role: Literal["user", "assistant"]
    parts: list[dict[str, Any]]
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ChatView:
    """A chat as it stands. `cost` includes the answers that were replaced. One that has not begun has no session."""

    session_id: str | None
    messages: list[ChatMessage]
    cost: CostView | None
    may_approve: bool


async def answer_chat(context: RequestContext, post: Post) -> Response:
    """Answer the AI SDK's `useChat`, in its UI message stream. The run goes on if the connection drops."""
    found = None
    while found is None:  # Another request took the turn first, which may change what this one means.
        chat = await read_chat(context, post.id, whole=False)
        if not (chat.is_whole or follows_last(post, chat.turns)):
            chat = await read_chat(context, post.id, whole=True)
        conversation, meaning = chat.conversation, meaning_of(post, chat.runs, chat.turns)
        if isinstance(meaning, GoOn):
            await decide_approvals(context, post, conversation, meaning.turn)
            if (last := meaning.turn.run) and Ending.of(last.row).outcome in (None, "completed"):
                meaning = Follow(last)
        if isinstance(meaning, Follow):
            found = meaning.run, context.relay.follow(meaning.run.row)
        else:
            found = await start_answer(context, post, chat, meaning)
    run, follower = found
    if run.row.session_id != conversation.session_id:
        conversation = Conversation(context, run.row.session_id, run.turn)
    copy = post.last if post.last.role == "assistant" else None
    return AnswerStream(context, run, follower, conversation, copy, context.location(f"/runs/{run.row.id}"))


async def resume_chat(context: RequestContext) -> Response:
    """The last answer from its start, in the UI message stream, even if it has ended. With none, a 204."""
    chat = await read_chat(context, context.id, whole=False)
    for run in chat.runs[-1:]:
        # A hook may have refused the run's prompt, or the session's own endpoints may have taken a turn since.
        if Ending.of(run.row).outcome is None or (chat.turns and chat.turns[-1].run is run):
            return AnswerStream(context, run, context.relay.follow(run.row), chat.conversation)
    return Response(status_code=204)


async def get_chat(context: RequestContext) -> Response:
    """The chat's messages, as `useChat` takes them. An id that you have not used has none."""
    chat = await read_chat(context, context.id, whole=True)
    if not (chat.owned and (row := chat.row)):
        return json_response(ChatView(None, [], None, context.caller.may_approve))
    cost = CostView.of((await context.engine.budget.statement(row.tree, chat.owned.id)).cost)
    conversation, turns = chat.conversation, chat.turns
    with context.file_memory.share(context.caller.id, context.policy.limits) as take:
        take(file_bytes := sum(files.referred_bytes(each.base64) or 0 for turn in turns for each in turn.prompt.files))
        said = conversation.messages
        if file_bytes:
            said = dict(enumerate(await context.read(lambda sql: load_messages(sql, row))))
        messages = []
        for turn in turns:
            if isinstance(prompt := said.get(turn.prompt_index), Prompt):
                messages += [
                    ChatMessage(turn.prompt_id, "user", prompt_parts(as_written(prompt)), {}),
                    await _answer(conversation, turn),
                ]
        return json_response(ChatView(chat.owned.id, messages, cost, context.caller.may_approve))


async def cancel_chat(context: RequestContext) -> Response:
    """Stop the answer that is under way, and wait until it has stopped. A request already sent is still paid for."""
    _, run = await find_chat(context, context.id)
    if run and Ending.of(run.row).outcome is None:
        await context.relay.cancel(run.row.id)
        await wait_for_ending(context.relay.follow(run.row), context.request.receive)
    return Response(status_code=204)


async def erase_chat(context: RequestContext) -> Response:
    """Erase the chat, with every message that was edited or regenerated. What it cost stays, and its id is free."""
    owned, _ = await find_chat(context, context.id)
    if owned is None:
        raise not_found("chat")
    return await erase(context, owned.id)


async def _answer(conversation: Conversation, turn: Turn) -> ChatMessage:
    ending = turn.run and Ending.of(turn.run.row)
    steps = conversation.steps(turn.prompt_index)
    await conversation.read_approvals(steps)
    shown = ending.applied_to(steps) if ending else steps
    parts = [part for step in shown for part in step_parts(step, conversation.approvals)]
    return ChatMessage(turn.answer_id, "assistant", parts, ending.metadata() if ending else {})
