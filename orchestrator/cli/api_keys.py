"""`orchestrator api-keys`: create, list and revoke the keys with which programs use the gateway."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime

from orchestrator.admin.api_keys import ApiKey
from orchestrator.cli.arguments import allowance_key_argument
from orchestrator.cli.output import add_output_format, note, say, say_json, table
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.orchestrator import Orchestrator

_UNVERIFIED = (
    "warning: an unverified key doesn't match its seal, so it is refused. "
    "Check that the HMAC key is the one that made it, or revoke it."
)


def configure_api_keys(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    creating = actions.add_parser("create", help="make a key, and print it once", allow_abbrev=False)
    add = creating.add_argument
    add("name", metavar="NAME", help="what `spend` and `revoke` call it")
    allowance_help = "what it spends from; see: orchestrator allowances"
    add("--allowance", type=allowance_key_argument, required=True, metavar="KEY", help=allowance_help)
    models_help = "a model that it may use, in which * is any text, or a provider (repeatable; default: any)"
    add("--model", "--models", action="append", dest="models", metavar="PROVIDER:NAME", help=models_help)
    until_help = "its last day or time in UTC, or a span from now such as 30d (default: until it is revoked)"
    add("--until", "--expires", metavar="DATE", help=until_help)
    creating.set_defaults(handler=_create)
    listing = actions.add_parser("list", help="list keys, oldest first", allow_abbrev=False)
    listing.set_defaults(handler=_list)
    revoking = actions.add_parser("revoke", help="end a key for good, in every gateway", allow_abbrev=False)
    revoking.add_argument("name", metavar="NAME", help="its name, or the key itself")
    revoking.set_defaults(handler=_revoke)
    for action in (creating, listing, revoking):
        add_output_format(action)


def _create(arguments: argparse.Namespace) -> int:
    async def create(orch: Orchestrator) -> int:
        key = await orch.api_keys.create(
            arguments.name, allowance=arguments.allowance, models=arguments.models, until=arguments.until
        )
        if arguments.output_format == "json":
            say_json(key)
        else:  # The key alone goes to stdout, so that a script can take it.
            models = f", on {', '.join(key.models)}" if key.models else ""
            until = f", until {_time(key.until)} UTC" if key.until else ""
            note(f"Created {key.name}, which spends from {key.allowance}{models}{until}. It won't be shown again:")
            say(str(key.api_key))
        return 0

    return run_with_orchestrator(create)


def _list(arguments: argparse.Namespace) -> int:
    async def show(orch: Orchestrator) -> int:
        keys = await orch.api_keys.list()
        if arguments.output_format == "json":
            say_json({"api_keys": [_without_secret(key) for key in keys]})
        else:
            say(_table(keys) if keys else "No API keys. Make one: orchestrator api-keys create NAME --allowance KEY")
        if any(key.state == "unverified" for key in keys):
            note(_UNVERIFIED)
        return 0

    return run_with_orchestrator(show)


def _revoke(arguments: argparse.Namespace) -> int:
    async def revoke(orch: Orchestrator) -> int:
        key = await orch.api_keys.revoke(arguments.name)
        if arguments.output_format == "json":
            say_json(_without_secret(key))
        else:
            say(f"Revoked {key.name}. Requests that it has already sent will finish.")
        return 0

    return run_with_orchestrator(revoke)


def _without_secret(key: ApiKey) -> dict[str, object]:
    return {name: value for name, value in asdict(key).items() if name != "api_key"}


def _table(keys: Sequence[ApiKey]) -> str:
    rows = [("NAME", "STATE", "ALLOWANCE", "CREATED (UTC)", "UNTIL (UTC)", "MODELS")]
    for key in keys:
        models = "-" if key.state == "unverified" else ", ".join(key.models) or "any"
        rows.append((key.name, key.state, key.allowance or "-", _time(key.created_at), _time(key.until), models))
    return table(rows)


def _time(at: datetime | None) -> str:
    return f"{at:%Y-%m-%d %H:%M}" if at else "-"
