"""The arguments that commands share: an agent's settings, a ceiling and a prompt."""

import argparse
import os
import select
import sys
from dataclasses import replace
from typing import Any

from actors.errors import UsageError
from actors.messages import TIERS, clean_text
from actors.money import parse_usd
from orchestrator.cli.output import note
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.providers.models import EXAMPLE
from orchestrator.recipes.checks import Checks
from orchestrator.recipes.overrides import WorkspaceFlags
from orchestrator.recipes.recipe import Recipe, same_provider
from orchestrator.redaction import SECRET_NAME, url_secrets
from orchestrator.running.output import read_schema
from orchestrator.running.prompts import MAX_PROMPT_CHARACTERS, check_prompt
from orchestrator.tags import parse_tags

_SETTINGS = (
    "temperature",
    "top_p",
    "stop",
    "reasoning_effort",
    "thinking_tokens",
    "timeout_seconds",
    "silence_seconds",
)
_AS_GIVEN = (
    "model",
    "base_url",
    "instructions",
    "compaction_model",
    "max_turns",
    "max_output_tokens",
    "max_tokens",
    "max_seconds",
    "wrap_up",
    "context_window",
)
_OF_WORKSPACE = ("hide_secrets", "shell_network", "shell_seconds", "delegate", "memory")


def warn_of_idle_wrap_up(arguments: argparse.Namespace) -> None:
    """Warn if --wrap-up can't apply: it needs a session's own ceiling, and this command's --max-usd is shared."""
    if arguments.wrap_up and arguments.max_usd_each is None:
        note("warning: --wrap-up applies only under --max-usd-each. Give that too, or there may be no answer.")


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the agent's flags. Every default is None, so that `recipe_from` can tell what was given."""
    add = parser.add_argument_group("agent").add_argument
    add("--model", type=_name, help=f"PROVIDER:NAME, such as {EXAMPLE}")
    add("--agent", type=_name, metavar="MODULE:NAME", help="an Agent in your code; other flags override its settings")
    add("--deps", type=_name, metavar="MODULE:NAME", help="an object in your code, which tools get as `context.deps`")
    add("--base-url", type=_name, metavar="URL", help="the provider's endpoint, as its own SDK takes it")
    add("--instructions", type=clean_text, metavar="TEXT", help="the system prompt")
    add("--output-schema", metavar="FILE", help="a JSON Schema that the answer must fit")
    add("--mcp-config", metavar="FILE", help="an mcpServers file, whose servers give tools")
    add("--fallback", type=_name, action="append", metavar="MODEL", help="used once retries are spent (repeatable)")
    add("--compaction-model", type=_name, metavar="MODEL", help="writes the summaries of long histories")

    add = parser.add_argument_group("workspace").add_argument
    add("-C", dest="folder", metavar="DIR", help="a folder that the agent may read, list and search")
    add("--allow", action="append", metavar="TOOLS", help="also any of write,edit,shell; or none")
    add("--workspace-trust", type=str.lower, choices=TIERS, help="the tier of the folder's text (default: workspace)")
    add("--delegate", action=argparse.BooleanOptionalAction, help="sub-agents (default: on in a workspace)")
    add("--memory", action=argparse.BooleanOptionalAction, help="saved notes (default: on in a workspace)")

    add("--hide-secrets", action=argparse.BooleanOptionalAction, help="keep .env and keys from tools (default: on)")
    add("--shell-network", action=argparse.BooleanOptionalAction, help="the network, for commands that you approve")
    add("--shell-readable", action="append", metavar="DIR", help="commands may read it too (repeatable); or none")
    add("--shell-env", action="append", metavar="NAME[=VALUE]", help="a variable for commands (repeatable)")
    add("--shell-seconds", type=float, metavar="N", help="for one command (default: 120)")

    add = parser.add_argument_group("limits on each run").add_argument
    add("--max-turns", type=int, metavar="N", help="replies (default: 200)")
    add("--max-output-tokens", type=int, metavar="N", help="the cap on one reply (default: 8192)")
    add("--max-tokens", type=int, metavar="N", help="input and output, over all replies")
    wrap_up = "answer with what it has before --max-usd is spent; for forks and jobs, --max-usd-each"
    add("--wrap-up", action=argparse.BooleanOptionalAction, help=wrap_up)
    add("--max-seconds", type=float, metavar="N", help="wall-clock time")
    add("--timeout-seconds", type=float, metavar="N", help="for one request in all (default: no limit)")
    add("--silence-seconds", type=float, metavar="N", help="for a reply's next bytes (default: 600, or the timeout)")
    add("--context-window", type=int, metavar="N", help="tokens; lowers the card's window, or stands in for it")

    add = parser.add_argument_group("sampling and reasoning (default: the provider's)").add_argument
    add("--temperature", type=float, metavar="N")
    add("--top-p", type=float, metavar="N")
    add("--stop", type=clean_text, action="append", metavar="TEXT", help="end the reply here (repeatable)")
    add("--reasoning-effort", type=_name, metavar="WORD", help="such as low, medium or high")
    add("--thinking-tokens", type=int, metavar="N", help="a budget for reasoning; 0 turns it off")


def add_ceiling_argument(
    parser: argparse.ArgumentParser,
    flag: str = "--max-usd",
    help: str = "a ceiling on what the session and its descendants spend",
) -> None:
    parser.add_argument(flag, type=dollars_argument, metavar="USD", help=help)


def dollars_argument(text: str) -> str:
    """Check an amount of dollars, and return it as the text that `max_usd=` takes."""
    try:
        parse_usd(text, "it")
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_tag_argument(
    parser: argparse._ActionsContainer,
    help: str = "a label by which `orchestrator spend` can group the cost; it can't be erased (repeatable)",
) -> None:
    """Add --tag, which fills `arguments.tags` with what `tags=` takes."""
    parser.add_argument("--tag", dest="tags", action=_AddTag, default={}, metavar="NAME=VALUE", help=help)


class _AddTag(argparse.Action):
    """The action of `--tag`, which checks each tag beside those before it."""

    def __call__(self, parser: object, arguments: argparse.Namespace, pair: Any, flag: str | None = None) -> None:
        try:
            arguments.tags = parse_tags([*map("=".join, arguments.tags.items()), pair])
        except UsageError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def add_allowance_argument(parser: argparse.ArgumentParser) -> None:
    help = "spend under this allowance, which `orchestrator allowances set` makes"
    parser.add_argument("--allowance", type=allowance_key_argument, metavar="KEY", help=help)


def allowance_key_argument(text: str) -> str:
    """A key, or the id `allowance:KEY` as messages give it. Only that form can have spaces around a key."""
    return text[len(ALLOWANCE_PREFIX) :] if text.lower().startswith(ALLOWANCE_PREFIX) else text.strip()


def add_prompt_argument(parser: argparse.ArgumentParser, help: str = "with none, or -, it is read from stdin") -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help=help)
    parser.add_argument("--stdin", action="store_true", help="add what is piped in to the end of PROMPT")


def recipe_from(arguments: argparse.Namespace, recorded: Recipe | None = None) -> Recipe:
    """The recorded settings under those that were given. Another `--agent` starts afresh, but goes no further."""
    recipe = recorded or Recipe()
    changes: dict[str, Any] = {}
    if arguments.agent:
        changes.update(agent=arguments.agent, import_folder=_absolute("."))
        is_another = (arguments.agent, changes["import_folder"]) != (recipe.agent, recipe.import_folder)
        if is_another and (recipe.agent or recipe.model):
            changes.update(reach=recipe.last_reach(), within_reach=True)
        if arguments.agent != recipe.agent:
            recipe = Recipe(
                workspace=recipe.workspace.for_another_agent(), checks=Checks(writable=recipe.checks.writable)
            )
    if arguments.deps:
        changes.update(deps=arguments.deps, deps_folder=_absolute("."))
    if arguments.model and recipe.model and not same_provider(arguments.model, recipe.model):
        # One provider's key must not go to another's endpoint.
        changes.update(base_url=None)
    # Naming code or a file again accepts it as it is now.
    code = None if arguments.agent or (arguments.deps and not recipe.agent) else recipe.checks.code
    servers = recipe.checks.servers if arguments.mcp_config is None else None
    changes.update(checks=replace(recipe.checks, code=code, servers=servers))
    changes.update(workspace=_workspace_flags(arguments, recipe.workspace))
    if arguments.fallback:
        changes.update(fallback=tuple(arguments.fallback))
    if arguments.mcp_config is not None:
        changes.update(mcp_config=_absolute(arguments.mcp_config))
    if arguments.output_schema is not None:
        changes.update(output_schema=read_schema(arguments.output_schema))
    changes.update(_given(arguments, _AS_GIVEN), settings=recipe.settings | _given(arguments, _SETTINGS))
    return replace(recipe, **changes)


def _workspace_flags(arguments: argparse.Namespace, recorded: WorkspaceFlags) -> WorkspaceFlags:
    changes = _given(arguments, _OF_WORKSPACE)
    if arguments.folder is not None:
        changes.update(folder=_absolute(arguments.folder))
    if arguments.allow:
        words = ",".join(map(clean_text, arguments.allow)).lower().replace(",", " ").split()
        changes.update(allow=() if words == ["none"] else tuple(dict.fromkeys(words)))
    if arguments.workspace_trust:
        changes.update(trust=arguments.workspace_trust)
    if (changes.get("allow") or arguments.workspace_trust) and not recorded.default_folder:
        changes.update(default_folder=changes.get("folder") or recorded.folder or _absolute("."))
    if folders := arguments.shell_readable:
        changes.update(shell_readable=() if folders == ["none"] else tuple(map(_absolute, folders)))
    return replace(recorded, **changes, shell_env=recorded.shell_env | dict(map(_variable, arguments.shell_env or ())))


def _variable(given: str) -> tuple[str, str | None]:
    name, equals, value = given.partition("=")
    if not (name.isascii() and name.isidentifier()) or clean_text(value) != value:
        raise UsageError("--shell-env takes NAME or NAME=VALUE, such as CI=1, in UTF-8.")
    if value and (SECRET_NAME.search(name) or any(url_secrets(value))):
        raise UsageError(f"A value of --shell-env is recorded, and this may be a key. Export it, and give only {name}.")
    return name, value if equals else None


def read_prompt(arguments: argparse.Namespace) -> str:
    """`arguments.prompt`, or stdin if that is None or `-`.

    Beside a prompt, stdin is read only on request: it may be a pipe that never closes, or a shell loop's own input.
    """
    prompt: str | None = arguments.prompt
    if prompt is None and sys.stdin and sys.stdin.isatty():
        raise UsageError('Give a prompt, as in "Say hello", or pipe one in.')
    if prompt is None or prompt == "-":
        prompt = read_stdin()
    elif getattr(arguments, "stdin", False):
        prompt = f"{prompt}\n\n{read_stdin()}"
    elif hasattr(arguments, "stdin") and getattr(arguments, "each", None) != "-" and _is_piped():
        note("stdin is not read beside a prompt. To add it to the prompt, pass --stdin.")
    if not prompt.strip():
        raise UsageError("The prompt is empty. Write one.")
    check_prompt(prompt)
    return clean_text(prompt)


def read_optional_prompt(arguments: argparse.Namespace) -> str | None:
    """Read the prompt, if one was given, for a command that continues a session without one."""
    if arguments.prompt is not None or arguments.stdin:
        return read_prompt(arguments)
    if _is_piped():
        note("stdin is not read here unless PROMPT is -.")
    return None


def read_stdin() -> str:
    try:
        data = sys.stdin.buffer.read(MAX_PROMPT_CHARACTERS + 1) if sys.stdin else b""
    except OSError as error:
        raise UsageError(f"Can't read stdin: {error.strerror}. Give the prompt as an argument.") from None
    if len(data) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"stdin has more than {MAX_PROMPT_CHARACTERS:,} bytes. Let the agent read it, with -C DIR.")
    if b"\0" in data or data.startswith(b"%PDF-"):
        raise UsageError(
            "stdin is not UTF-8 text. Save it as UTF-8; for a picture or a PDF, use --image or --document."
        )
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip("\n")
    if not text.strip():
        raise UsageError("Nothing came on stdin. Pipe the prompt in, or give it as an argument.")
    return text


def _is_piped() -> bool:
    """Whether stdin has bytes waiting. None is taken."""
    try:
        if sys.stdin.isatty():
            return False
        poll = select.poll()
        poll.register(sys.stdin, select.POLLIN)
        is_device = os.fstat(sys.stdin.fileno()).st_rdev != 0
        return not is_device and any(events & select.POLLIN for _, events in poll.poll(0))
    except (AttributeError, OSError):
        return False


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _name(text: str) -> str:
    if not text.strip() or not text.strip().isprintable():
        raise argparse.ArgumentTypeError("it must be printable UTF-8 text, and not empty")
    return text.strip()


def _absolute(path: str) -> str:
    if not path:
        raise UsageError("A path is empty. Name a file or a folder.")
    try:
        absolute = os.path.realpath(os.path.expanduser(path))
    except OSError:
        raise UsageError("The current folder no longer exists. Change to another.") from None
    if clean_text(absolute) != absolute:
        raise UsageError(f"The path {absolute} is not UTF-8, so it can't be recorded. Rename it.")
    return absolute
