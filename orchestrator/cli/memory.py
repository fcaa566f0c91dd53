"""`orchestrator memory`: list and delete the notes that agents have saved."""

import argparse
from pathlib import Path

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.cli.output import add_output_format, say, say_json
from orchestrator.clock import moment
from orchestrator.plurals import plural
from orchestrator.sources.memory import note_file
from orchestrator.sources.notes import Note


def configure_memory(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="list notes, oldest first", allow_abbrev=False)
    listing.set_defaults(handler=_list)
    deleting = actions.add_parser("delete", help="erase notes from the file", allow_abbrev=False)
    deleting.add_argument("ids", nargs="*", metavar="ID", type=clean_text)
    deleting.add_argument("--all", action="store_true", help="erase every note of --scope")
    deleting.set_defaults(handler=_delete)
    for action in (listing, deleting):
        action.add_argument("--scope", type=clean_text, help="only this scope's notes")
        action.add_argument("--path", type=Path, help="the memory file (default: memory.db in the home folder)")
        add_output_format(action)


def _list(arguments: argparse.Namespace) -> int:
    file = note_file(arguments.path)
    if arguments.path and not file.path.exists():
        raise UsageError(f"There is no memory file at {file.path}. Check --path.")
    notes = file.notes(arguments.scope)
    if arguments.output_format == "json":
        say_json({"notes": [_as_json(note) for note in notes]})
        return 0
    for note in notes:
        saved = moment(note.saved_at_ms)
        say(f"{note.id}  {saved:%Y-%m-%d %H:%M} UTC  {note.tier}  {note.scope}")
        say("\n".join(f"    {line}" for line in note.text.splitlines()))
    if not notes:
        say("No notes.")
    return 0


def _as_json(note: Note) -> dict[str, object]:
    return {
        "id": note.id,
        "scope": note.scope,
        "text": note.text,
        "tier": note.tier,
        "saved_at": moment(note.saved_at_ms),
    }


def _delete(arguments: argparse.Namespace) -> int:
    if bool(arguments.ids) == arguments.all or (arguments.all and arguments.scope is None):
        raise UsageError("Give either the ids of notes, or --all with --scope. See: orchestrator memory list")
    deleted = note_file(arguments.path).delete(arguments.scope, arguments.ids or None)
    if arguments.output_format == "json":
        say_json({"deleted": deleted})
    else:
        say(f"Deleted {plural(deleted, 'note')}.")
    return 0
