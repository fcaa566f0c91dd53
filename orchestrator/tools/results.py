"""Turns what a tool's function returns into what the model is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass, replace

from actors.context.estimate import clip, clip_parts
from actors.errors import UsageError
from actors.messages import Document, File, Image, Part, ToolResult, clean_text, text_with_labels
from orchestrator.errors import UnreadableResult
from orchestrator.serialise import to_json
from orchestrator.tools.media import read_file, within_limits
from orchestrator.tools.tool import ToolOutput

_TOO_MANY = "[This turn's results have too many files, so these are left out. Ask for them in another turn.]"


def as_output(value: object) -> ToolOutput:
    """A list with an `Image` or a `Document` in it is a list of parts. Any other is JSON."""
    if isinstance(value, ToolOutput):
        return value
    if value is None:
        return ToolOutput("Done.")
    if isinstance(value, list | tuple) and not {*map(type, value)}.isdisjoint((Image, Document)):
        return ToolOutput([_as_part(each) for each in value])
    return ToolOutput(_as_part(value))


def with_checked_files(output: ToolOutput) -> ToolOutput:
    """Check the files in a tool's output. An `Image` or a `Document` can be made by hand, with anything in it."""
    checked = (part if isinstance(part, str) else read_file(part) for part in output.parts)
    return output.with_parts(within_limits(checked, "A tool's result"))


def fitting_beside(output: ToolOutput, earlier: Iterable[object]) -> ToolOutput:
    """Apply the limits on files across all of one reply's results, or a model could fill the memory with its calls."""
    if files := output.files:
        taken = (file for each in earlier if isinstance(each, ToolResult) for file in each.files)
        try:
            within_limits((*taken, *files))
        except UsageError:
            return output.with_parts([text_with_labels((*output.parts, _TOO_MANY))])
    return output


def shown_parts(output: ToolOutput, without_keys: Callable[[str], str], max_tokens: int) -> Sequence[Part]:
    """What goes into the transcript. Some providers take only text as an error."""

    def safe(part: Part) -> Part:
        if isinstance(part, str):
            return without_keys(clean_text(part))
        return replace(part, name=without_keys(part.name)) if isinstance(part, Document) else part

    if output.is_error or not output.files:
        return [clip(without_keys(clean_text(text_with_labels(output.parts))), max_tokens)]
    return clip_parts([safe(part) for part in output.parts if not isinstance(part, str) or part.strip()], max_tokens)


def _as_part(value: object) -> Part:
    if isinstance(value, Part):
        return clean_text(value) if isinstance(value, str) else value
    try:
        text = to_json(value).decode()
    except (TypeError, ValueError, RecursionError):
        raise UnreadableResult(
            f"It returned a {type(value).__name__} object that can't be written as JSON. Return text or JSON data: "
            "decode any bytes, or pass them to read_image or read_document."
        ) from None
    if '"base64":' in text and _holds_a_file(value):
        raise UnreadableResult(
            f"It returned an Image or a Document inside a {type(value).__name__}, where the model would get only "
            "base64. Return a flat list, such as [data, image]."
        )
    return text


def _holds_a_file(value: object) -> bool:
    if isinstance(value, File):
        return True
    if is_dataclass(value):
        return any(_holds_a_file(getattr(value, each.name)) for each in fields(value))
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_a_file, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "model_fields_set") and _holds_a_file(vars(value))
