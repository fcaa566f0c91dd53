"""`orchestrator chat`: a conversation in the terminal, its commands, and what its signals mean."""

import argparse
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio

from actors.errors import OrchestratorError, UsageError
from actors.messages import File, Message, Prompt, Reply
from orchestrator.agent import Agent
from orchestrator.cli.arguments import (
    add_agent_arguments,
    add_allowance_argument,
    add_ceiling_argument,
    add_tag_argument,
    recipe_from,
)
from orchestrator.cli.chat_history import ChatHistory
from orchestrator.cli.chat_input import Lines, PipedLines, open_lines
from orchestrator.cli.chat_model import describe_model, switch_model
from orchestrator.cli.chat_screen import PipeScreen, Screen
from orchestrator.cli.chat_turns import Turns
from orchestrator.cli.context_view import describe_context
from orchestrator.cli.ids import SESSION_HELP, find_session
from orchestrator.cli.output import data_stream, one_line
from orchestrator.cli.run import check_ready, concerning, start_session
from orchestrator.cli.running import EXIT_CODES, add_drain_argument, run_with_orchestrator
from orchestrator.home import find_home
from orchestrator.orchestrator import Orchestrator
from orchestrator.running import opening
from orchestrator.running.building import build_agent
from orchestrator.running.session import Session
from orchestrator.task_groups import alongside
from orchestrator.threads import in_source_thread
from orchestrator.tools.media import read_document, read_image, within_limits

COMMANDS = {
    "/context": "what fills the window, and the cache's state",
    "/compact": "replace older messages with a lossy summary",
    "/cost": "what is spent, held and left",
    "/fork [PROMPT]": "go on in a fork, under the same ceiling",
    "/rewind [N]": "take back the last N prompts, by default one; files and spend stay",
    "/back": "return to the session that was forked or rewound",
    "/model [NAME]": "show the model, or go on with another",
    "/continue": "take up a turn that was cut, cancelled or left waiting",
    "/image FILE": "send an image with the next prompt",
    "/document FILE": "send a PDF with the next prompt",
    "/help": "this list",
    "/exit": "leave; the session can be resumed",
}
_KEYS = "Alt-Enter adds a line. Tab completes. Ctrl-R searches. Ctrl-C cancels. Ctrl-D leaves."
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)


def configure_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help=f"resume this session: {SESSION_HELP}")
    parser.add_argument("--from", dest="history", metavar="ID", help="begin with that session's history and settings")
    add_ceiling_argument(parser)
    add_allowance_argument(parser)
    add_tag_argument(parser)
    add_drain_argument(parser)
    add_agent_arguments(parser)
    parser.set_defaults(handler=_chat, reserves_stdout=True)


def _chat(arguments: argparse.Namespace) -> int:
    if arguments.id is not None and arguments.history is not None:
        raise UsageError("Give an ID to resume that session, or --from ID to start a new one from it, but not both.")
    if arguments.id is not None and (arguments.allowance is not None or arguments.tags):
        raise UsageError("A session keeps its allowance and its tags. For others, start a new one with --from ID.")

    async def chat(orch: Orchestrator) -> int:
        session = await _open_session(orch, arguments)
        history = ChatHistory(find_home())
        earlier = await history.prompts(orch.engine.record) if sys.stdin.isatty() else []
        with open_lines(earlier, COMMANDS) as lines, concerning(session.id):
            return await Chat(orch, session, lines, _open_screen(), history).hold()

    return run_with_orchestrator(chat, arguments.drain_seconds)


async def _open_session(orch: Orchestrator, arguments: argparse.Namespace) -> Session[Any, Any]:
    given = arguments.history if arguments.id is None else arguments.id
    earlier = None if given is None else await find_session(orch, given)
    agent: Agent[Any, Any] = build_agent(recipe_from(arguments, await orch.recipe(earlier) if earlier else None))
    await check_ready(orch, agent)
    if earlier and arguments.id is not None:
        return await orch.resume(earlier, agent, max_usd=arguments.max_usd)
    return await start_session(orch, agent, arguments, earlier)


class Chat:
    """One conversation, read a line at a time.

    At a terminal, no error and no Ctrl-C ends it. Fed from a pipe, it ends at either, as other commands do.
    """

    def __init__(
        self, orch: Orchestrator, session: Session[Any, Any], lines: Lines, screen: Screen, history: ChatHistory
    ) -> None:
        self._history = history
        self._orch = orch
        self._lines = lines
        self._screen = screen
        self._turns = Turns(orch, session, lines, screen)
        self._parents: list[Session[Any, Any]] = []
        self._files: tuple[File, ...] = ()
        self._is_interactive = not isinstance(lines, PipedLines)
        self._is_leaving = False

    @property
    def _root(self) -> Session[Any, Any]:
        """The session that the chat began in. Its cost covers all its forks'."""
        return self._parents[0] if self._parents else self._turns.session

    async def hold(self) -> int:
        """The exit code."""
        taken = (signal.SIGHUP, signal.SIGINT) if self._is_interactive else (signal.SIGHUP,)
        with anyio.open_signal_receiver(*taken) as signals:
            async with alongside(lambda: self._obey(signals)):
                await self._greet()
                await self._converse()
                was_stopped = self._orch.engine.draining.is_set()
                await self._leave()
        if was_stopped:
            return EXIT_CODES["cancelled"]
        return 0 if self._is_interactive else self._turns.exit_code

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                # The terminal has closed. Dying now would lose the usage of a request, and close its ceiling.
                signal.signal(signal.SIGHUP, signal.SIG_IGN)
                signal.raise_signal(signal.SIGTERM)
            elif self._is_leaving:
                await self._orch.engine.drain(0)
            else:
                await self._turns.session.cancel()

    async def _greet(self) -> None:
        session, tell = self._turns.session, self._screen.tell
        ceilings = await session.ceilings()
        ceiling = f"ceiling ${ceilings[0].max_usd}" if ceilings else "no ceiling"
        tell(f"{session.agent.model} · {ceiling} · session {session.id}")
        if session.notice:
            tell(session.notice)
        if self._is_interactive:
            tell("/help lists the commands. Ctrl-D leaves.")
            await self._recall()
        if await self._orch.approvals(session.id):
            tell("A call waits for approval. /continue shows it.", "yellow")
        await self._turns.warn_of_ceilings()

    async def _recall(self) -> None:
        messages = await self._turns.session.messages()
        if asked := [prompt.text for _, prompt in _asked(messages)]:
            self._screen.tell(f"{len(messages):,} messages so far. The last prompt: {one_line(asked[-1], 200)}")
            if isinstance(messages[-1], Reply):
                self._screen.answer(messages[-1].text)

    async def _converse(self) -> None:
        while not (self._is_leaving or self._orch.engine.draining.is_set()):
            line, self._turns.unread = self._turns.unread or await self._lines.read(), None
            if line is None:
                return
            try:
                await self._follow(line.strip())
            except OrchestratorError as error:
                if not self._is_interactive:
                    raise
                self._screen.tell(f"error: {error}", "red")

    async def _follow(self, line: str) -> None:
        if not (command := _COMMAND.fullmatch(line)):
            await self._send(line)
            return
        turns, screen = self._turns, self._screen
        match command[1].lower(), command[2]:
            case "/context", None:
                screen.show(describe_context(await turns.session.context()))
            case "/compact", None:
                await turns.compact()
            case "/cost", None:
                screen.show(await _describe_cost(self._orch, turns.session, self._root))
            case "/fork", prompt:
                self._enter(await turns.session.fork())
                await self._send(prompt or "")
            case "/rewind", count:
                await self._rewind(count or "1")
            case "/back", None:
                if not self._parents:
                    raise UsageError("This chat has not forked, so there is nothing to go back to.")
                model, turns.session = turns.session.agent.model, self._parents.pop()
                its_own = "" if turns.session.agent.model == model else f", whose model is {turns.session.agent.model}"
                screen.tell(f"Back in session {turns.session.id}{its_own}.")
            case "/model", None:
                screen.show(await describe_model(self._orch, turns.session))
            case "/model", str(name):
                turns.session, warning = await switch_model(self._orch, turns.session, name)
                screen.tell(f"Now using {await describe_model(self._orch, turns.session)}.")
                if warning:
                    screen.tell(f"warning: {warning}", "yellow")
            case "/continue", None:
                await turns.run(None)
            case "/image", str(path):
                await self._attach(read_image, path, "image")
            case "/document", str(path):
                await self._attach(read_document, path, "document")
            case "/help", None:
                screen.show("\n".join([*(f"{usage:<16}{summary}" for usage, summary in COMMANDS.items()), _KEYS]))
            case "/exit" | "/quit", None:
                self._is_leaving = True
            case name, _:
                usage = next((usage for usage in COMMANDS if usage.split()[0] == name), None)
                if usage:
                    raise UsageError(f"Write it as: {usage}")
                raise UsageError(f"There is no command {name}. /help lists them; to send this as a prompt, quote it.")

    def _enter(self, fork: Session[Any, Any]) -> None:
        self._parents.append(self._turns.session)
        self._turns.session = fork
        self._screen.tell(f"Now in fork {fork.id}. /back returns to {self._parents[-1].id}.")

    async def _rewind(self, count: str) -> None:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", count):
            raise UsageError("Write it as: /rewind, or /rewind N to take back the last N prompts.")
        session = self._turns.session
        if not (asked := _asked(await session.messages())):
            raise UsageError("There is no prompt to take back yet.")
        if int(count) > len(asked):
            raise UsageError(f"There are not so many prompts. To go back to the start, type: /rewind {len(asked)}")
        at, prompt = asked[-int(count)]
        fork = await session.fork(at=at)
        self._screen.tell(f"Rewound to before: {one_line(prompt.text, 200)}")
        self._screen.tell("Files that were changed and money that was spent are not undone.", "yellow")
        self._enter(fork)

    async def _send(self, prompt: str) -> None:
        if prompt:
            if self._is_interactive:
                self._history.add(self._turns.session.id)
            files, self._files = self._files, ()
            await self._turns.run([*files, prompt] if files else prompt)

    async def _attach(self, read: Callable[[str], File], path: str, noun: str) -> None:
        self._files = within_limits((*self._files, await in_source_thread(read, _as_typed(path))))
        self._screen.tell(f"The {noun} goes with the next prompt.")

    async def _leave(self) -> None:
        self._is_leaving = True
        session, root = self._turns.session, self._root
        if (await root.cost()).reason == "usage_pending":
            self._screen.tell("Waiting for the usage of a cancelled request; Ctrl-C gives up.")
        await self._orch.drain()
        self._screen.tell(f"cost {await root.cost()} · to go on, run: orchestrator chat {session.id}")


def _asked(messages: list[Message]) -> list[tuple[int, Prompt]]:
    """The user's own prompts, each with the number of messages before it."""
    return [(at, each) for at, each in enumerate(messages) if isinstance(each, Prompt) and not each.automatic]


def _as_typed(path: str) -> str:
    """Unescape a path. A terminal quotes or escapes the name of a file that is dropped on it."""
    return path if os.path.exists(path) else re.sub(r"\\(.)", r"\1", path.strip("'\""))


async def _describe_cost(orch: Orchestrator, session: Session[Any, Any], root: Session[Any, Any]) -> str:
    statement = await orch.engine.budget.statement(*await opening.find_account(orch.engine, session.id))
    usage = statement.usage
    lines = [
        f"Cost     {statement.cost}, for {session.id} and its descendants",
        f"Tokens   {usage.input_tokens:,} input, {usage.cache_read_tokens:,} cache read, "
        f"{usage.cache_write_tokens:,} cache write, {usage.output_tokens:,} output",
    ]
    if root is not session:
        lines.append(f"In all   {await root.cost()}, for {root.id}, where this chat began")
    ceilings = [
        f"Ceiling  ${each.max_usd}: ${each.spent_usd} spent, ${each.held_usd} held, "
        + (f"closed ({each.closed})" if each.closed else f"${each.left_usd} left")
        for each in await session.ceilings()
    ]
    return "\n".join(lines + (ceilings or ["Ceiling  none"]))


def _open_screen() -> Screen:
    if not data_stream().isatty():
        return PipeScreen()
    from orchestrator.cli.chat_terminal import terminal_screen

    return terminal_screen()
