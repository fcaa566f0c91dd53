"""What Chat Completions and Responses requests share, at OpenAI and at the servers that imitate it."""

from typing import ClassVar

from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.fields import text, whole_number
from orchestrator.gateway.bodies.refusals import quoted, unbounded
from orchestrator.gateway.bodies.routers import ROUTER_FIELDS, refuse_routing
from orchestrator.providers import models
from orchestrator.providers.wire_json import Json

_UNBOUNDED = {
    **dict.fromkeys(("web_search_options", "search_parameters", "enable_search"), "a search by the provider"),
    **dict.fromkeys(("audio", "image_config"), "output other than text"),
}
_MARKS = ("cache_control", "prompt_cache_breakpoint", "prompt_cache_options")
_MEDIA = frozenset({"image_url", "input_audio", "audio_url", "video_url", "file"})
_NO_LIMIT = -1  # To llama.cpp, Ollama and LM Studio.
_TEXT_PARTS = frozenset({"text", "input_text", "output_text", "refusal", "thinking", "reasoning_text", "summary_text"})

SHARED_FIELDS = (
    "model stream service_tier tools n n_cmpl best_of n_predict max_tokens reasoning mode modalities ttl type role "
    f"content url file_data file_id file_url {' '.join((*_UNBOUNDED, *_MARKS, *_MEDIA))} {ROUTER_FIELDS}"
)


class OpenAIStyleBody(Body):
    """The body of a request in either of OpenAI's protocols."""

    _cap_fields: ClassVar[tuple[str, ...]]

    def _read_shared(self, fields: Json) -> None:
        # Servers differ on which of several caps they obey, so the largest is held.
        self._caps = {
            name: _NO_LIMIT if fields[name] == _NO_LIMIT else whole_number(fields, name, 1) or 0
            for name in self._cap_fields
            if fields.get(name) is not None
        }
        self._cap = max((cap for cap in self._caps.values() if cap != _NO_LIMIT), default=None)
        for name in ("n", "n_cmpl", "best_of"):
            if name in fields:
                self._set_choices(whole_number(fields, name, 0))
        self._refuse_any(fields, _UNBOUNDED)
        self._refuse_media_output("modalities", fields.get("modalities"))
        refuse_routing(self._names, fields, self.model)
        self._read_tier(fields)
        self._read_marks(fields)
        self._set_thinking(self._read_reasoning(fields))

    def _read_reasoning(self, holder: Json) -> int | None:
        """Read the `reasoning` field, and return OpenRouter's budget for thinking."""
        if not isinstance(holder.get("reasoning"), dict):
            return None
        reasoning = self._names.of(holder["reasoning"], "reasoning")
        # The pro mode bills the input and the output of several passes.
        if (mode := text(reasoning, "mode")) not in ("", "standard"):
            raise unbounded(f"the reasoning mode {quoted(mode)}", "Leave it out, and raise the effort instead.")
        return whole_number(reasoning, "max_tokens", _NO_LIMIT)

    def _cap_changes(self, cap: int, missing: tuple[str, ...]) -> Json:
        """The changes that enforce `cap`. `missing` are the fields to add, if the server obeys none of the client's."""
        changes: Json = {name: cap for name, own in self._caps.items() if not 0 < own <= cap}
        changes |= {name: cap for name in missing if name not in self._caps}
        if budget := self._lowered_thinking(cap):
            changes["reasoning"] = {"max_tokens": budget}
        return changes

    def _read_parts(self, content: object, *, takes_images: bool = True) -> None:
        """Read a message's parts. Where a message takes no images, a server may write one out as text."""
        for part in self._names.each(content):
            self._read_marks(part)
            kind = text(part, "type")
            if kind in _TEXT_PARTS and _MEDIA.isdisjoint(part):  # vLLM may go by a part's fields.
                continue
            if kind in ("image_url", "input_image", "computer_screenshot") and takes_images:
                self._read_image(part)
            elif kind == "input_file" and part.get("file_data") and not (part.get("file_id") or part.get("file_url")):
                self._input.add_document()
            else:
                self._input.add_unseen()
                if "audio" in kind or "video" in kind:
                    self._needs.add_audio()

    def _read_image(self, part: Json) -> None:
        image = part.get("image_url")
        url = text(self._names.of(image, "image_url"), "url") if isinstance(image, dict) else text(part, "image_url")
        self._input.add_image_url("" if part.get("file_id") else url)

    def _read_marks(self, holder: Json) -> None:
        for name in _MARKS:
            if name in holder and holder[name] is not None:
                ttl = text(self._names.of(holder[name], name), "ttl")
                if models.is_of(models.BILLS_MARKED_CACHE_WRITES, self.model):
                    self._needs.writes_cache = True
                    if ttl not in ("", "5m", "30m"):
                        self._needs.add_cache_life(ttl)
