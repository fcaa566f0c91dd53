"""The models to which an API key is limited: how people write them, and which requests they match."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from actors.errors import UsageError
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.routes import split_model

_MAX_PATTERNS = 100


def read_patterns(given: str | Sequence[str]) -> tuple[str, ...]:
    """Parse comma-separated model patterns: PROVIDER:MODEL, in which `*` stands for any text, or a provider alone.

    An empty one is refused, since an unset variable must not give a key every model.
    """
    listed = given if isinstance(given, list | tuple) else [given]
    written = [part.strip() for each in listed if isinstance(each, str) for part in each.split(",")]
    if len(written) < len(listed) or not (written and all(written)):
        raise UsageError("A key's models are names such as anthropic:*haiku*, and none may be empty.")
    if len(written) > _MAX_PATTERNS:
        raise UsageError(f"A key can name at most {_MAX_PATTERNS} models. Cover several with a *, as in openai:*.")
    names = (f"{name}:*" if name.lower() in PRESETS else name for name in written)
    return tuple(dict.fromkeys(":".join(split_model(name)) for name in names))


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a request's PROVIDER:MODEL is among them."""
    # Some names have brackets, so only the star is special.
    globs = (re.sub(r"[\[?]", r"[\g<0>]", _comparable(pattern)) for pattern in patterns)
    match = re.compile("|".join(map(fnmatch.translate, globs))).match
    return lambda model: match(_comparable(model)) is not None


def _comparable(model: str) -> str:
    """The path picks between OpenAI's two cards for a model, and whoever limits a key means the model."""
    model = model.lower()
    return f"openai{model.removeprefix('openai-chat')}" if model.startswith("openai-chat:") else model
