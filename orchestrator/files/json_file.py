"""Reading a JSON file that a person wrote."""

import json
import os
from typing import Any

from actors.errors import UsageError
from orchestrator.home import PathArg

_MAX_BYTES = 4 * 1024 * 1024


def read_json(path: PathArg, what: str, *, comments: bool = False) -> Any:
    """Read a JSON file. Errors never quote a value, which may be a key, only its place. `comments` allows trailing
    commas too."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise UsageError(f"The {what} {path} gives {key!r} twice. Keep one.")
            found[key] = value
        return found

    def without_comments(text: str) -> Any:
        import json5  # Hundreds of times slower than json, so it reads only what that can't.

        # It would turn an error of the hook's into text, so repeats are looked for afterwards.
        objects: list[Any] = []

        def note(pairs: Any) -> dict[str, Any]:
            objects.append(pairs)
            return dict(pairs)

        value, error, position = json5.parse(text, object_pairs_hook=note)
        if error:
            raise json.JSONDecodeError("Look for a missing comma, quote or bracket", text, position)
        for pairs in objects:
            without_repeats(pairs)
        return value

    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"The {what} {path} is larger than {_MAX_BYTES >> 20} MiB. Is it the right file?")
        try:
            return json.loads(content, object_pairs_hook=without_repeats)
        except json.JSONDecodeError as error:
            if not comments:
                raise
            return without_comments(error.doc)
    except OSError as error:
        raise UsageError(f"Can't read the {what} {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"The {what} {path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            f"JSON has straight double quotes{'' if comments else ', no comments and no trailing commas'}."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"The {what} {path} holds a number that is too long.") from None
    except RecursionError:
        raise UsageError(f"The {what} {path} is nested too deeply.") from None
