"""Finding a caller's chat by the id that its client chose."""

from dataclasses import dataclass

from orchestrator.record import ownership, run_rows, sessions
from orchestrator.record.ownership import Owned
from orchestrator.record.run_rows import ChatRun
from orchestrator.record.sessions import SessionRow
from orchestrator.record.sql import Sql
from orchestrator.server.chat.conversation import Conversation
from orchestrator.server.chat.turns import Turn, turns_of
from orchestrator.server.request_context import RequestContext


@dataclass(frozen=True, slots=True)
class Chat:
    """A chat as it stands. `owned` is its session, which `key` finds, once it has one.

    `row` and `conversation` are of that session, or of the fork in which it went on. `runs` are oldest first.
    Unless it `is_whole`, it has only the newest run, and the turns from that one's on.
    """

    key: str
    owned: Owned | None
    row: SessionRow | None
    runs: list[ChatRun]
    conversation: Conversation
    turns: list[Turn]
    is_whole: bool


async def find_chat(context: RequestContext, chat_id: str) -> tuple[Owned | None, ChatRun | None]:
    """Find a chat's session and its newest run."""
    return (await context.read(lambda sql: _find(sql, context.caller.id, chat_id)))[1:]


async def read_chat(context: RequestContext, chat_id: str, *, whole: bool) -> Chat:
    def read(sql: Sql) -> Chat:
        key, owned, newest = _find(sql, context.caller.id, chat_id)
        if owned is None:
            return Chat(key, None, None, [], Conversation(context, ""), [], is_whole=True)
        row = sessions.find(sql, newest.row.session_id if newest else owned.id)
        start = newest if not whole and newest and newest.turn.prompt_position is not None else None
        if start and row.base and sessions.erasures(sql, row.id):  # Its messages are no longer where its turns say.
            start = None
        runs = [start] if start else run_rows.of_chat(sql, owned.id)
        conversation = Conversation(context, row.id, start.turn if start else None)
        conversation.take(conversation.fetch(sql))
        return Chat(key, owned, row, runs, conversation, turns_of(runs, conversation.prompts()), start is None)

    return await context.read(read)


def _find(sql: Sql, caller: str, chat_id: str) -> tuple[str, Owned | None, ChatRun | None]:
    scope = "chat"
    while True:
        key = ownership.private_key(caller, scope, chat_id) or ""
        if (owned := ownership.by_key(sql, key)) is None:
            return key, None, None
        if not sessions.is_erased(sql, owned.id):
            return key, owned, next(iter(run_rows.of_chat(sql, owned.id, 1)), None)
        scope = f"chat after {owned.id}"  # An erased session keeps its key, and the chat's id is free again.
