"""Starting the run that a chat's request asks for."""

from dataclasses import replace
from functools import partial

from actors.messages import Part
from orchestrator.ids import new_id
from orchestrator.record import run_rows, waits
from orchestrator.record.run_rows import ChatRun, ChatTurn, RunRow
from orchestrator.record.sql import Sql
from orchestrator.running import opening
from orchestrator.server import account
from orchestrator.server.chat.chats import Chat
from orchestrator.server.chat.conversation import Conversation
from orchestrator.server.chat.posts import Post
from orchestrator.server.chat.turns import Ask, GoOn, Regenerate, Turn, text_digest
from orchestrator.server.feed import Follower
from orchestrator.server.refusals import Refusal
from orchestrator.server.request_context import RequestContext
from orchestrator.server.runs import begin_run
from orchestrator.server.sessions import open_session, rewind
from orchestrator.threads import in_source_thread


async def start_answer(
    context: RequestContext, post: Post, chat: Chat, meaning: Ask | Regenerate | GoOn
) -> tuple[ChatRun, Follower] | None:
    """Start the chat's next run. Returns None if another request has started it meanwhile."""
    context.engine.runs.check_room()
    if chat.owned and post.chat.agent not in (None, chat.owned.agent):
        raise Refusal(409, "key_in_use", f"This chat is with the agent {chat.owned.agent}. Start a new chat.")
    prompt = await _prompt(context, post) if isinstance(meaning, Ask) else None
    owned, new = (chat.owned, None) if chat.owned else await open_session(context, post.chat, chat.key)
    session = new.row if new else chat.row or await opening.find_row(context.engine, owned.id)

    run_id = new_id("run_", None, None)
    turn, kept = _place(post, chat.conversation, meaning, run_id)
    if kept is not None:
        session = await rewind(context, owned, session, kept)
    row = RunRow(run_id, session.id, context.engine.clock.unique_us())
    run = ChatRun(row, owned.id, chat.runs[-1].number + 1 if chat.runs else 0, turn)
    create = partial(run_rows.create_in_chat, run=run, caller=context.caller.id)
    if not (follower := await begin_run(context, owned, session, prompt, row, create)):
        return None
    if kept is not None:
        await _withdraw_waits(context, chat.conversation, session.tree)
    return run, follower


async def decide_approvals(context: RequestContext, post: Post, conversation: Conversation, turn: Turn) -> None:
    """Apply the client's decisions and notes. The call itself comes from the record, never from the client."""
    steps = conversation.steps(turn.prompt_index)[-1:]
    await conversation.read_approvals(steps)
    for approval_id, decision in post.last.decisions().items():
        status = conversation.approvals.get(approval_id)
        # The other decision gets a refusal. One that comes too late is passed over, and the page is shown a denial.
        if status and status.wait.state in ("waiting", "denied" if decision.approve else "approved"):
            await account.decide(context, approval_id, decision)


async def _prompt(context: RequestContext, post: Post) -> str | list[Part]:
    message = post.last
    parts = await in_source_thread(message.prompt) if message.file_characters() else message.prompt()
    context.charge(len(message.text.encode()) + message.file_characters())
    return message.text if all(isinstance(part, str) for part in parts) else parts


def _place(
    post: Post, conversation: Conversation, meaning: Ask | Regenerate | GoOn, run_id: str
) -> tuple[ChatTurn, int | None]:
    """The run's place in the chat, and how many messages to keep if it goes back."""
    if isinstance(meaning, Ask):
        index = meaning.replaces.prompt_index if meaning.replaces else conversation.next_prompt_index
        position = None if meaning.replaces else conversation.position_of(index)
        turn = ChatTurn(post.last.id, run_id, index, index + 1, text_digest(post.last.text), post.digest, position)
        return turn, index if meaning.replaces else None
    old = meaning.turn
    said = old.run.turn.text_digest if old.run else text_digest(old.prompt.text)
    turn = ChatTurn(old.prompt_id, run_id, old.prompt_index, old.prompt_index + 1, said, post.digest)
    if isinstance(meaning, Regenerate):
        return turn, turn.begins_at
    position = conversation.position_of(old.prompt_index)
    return replace(turn, answer_id=old.answer_id, begins_at=conversation.length, prompt_position=position), None


async def _withdraw_waits(context: RequestContext, conversation: Conversation, tree: str) -> None:
    """Withdraw the waits of an answer that was replaced, since nothing will resume it."""

    def withdraw(sql: Sql) -> None:
        for wait_id in asked:
            waits.withdraw(sql, wait_id)

    if asked := conversation.open_wait_ids():
        await context.engine.budget.commit([tree], withdraw)
