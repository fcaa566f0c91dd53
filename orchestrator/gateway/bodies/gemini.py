"""Reads a generateContent request."""

from actors.ports import Route
from orchestrator.gateway.bodies.body import BUILT_IN_TOOL_TOKENS, Body
from orchestrator.gateway.bodies.fields import Fields, is_set, text, whole_number
from orchestrator.providers.wire_json import Json

_UNBOUNDED = {
    **dict.fromkeys(("speechConfig", "imageConfig"), "output other than text"),
    "routingConfig": "a model that the provider picks",
}
_STORED = ("cachedContent", "continuationToken")
_TEXT_FIELDS = frozenset(
    {"text", "functionCall", "executableCode", "codeExecutionResult", "thought", "thoughtSignature"}
)
_SILENT = ("image/", "text/", "application/pdf", "application/json")


class GeminiBody(Body):
    """The body of a generateContent request."""

    _names = Fields(
        "model contents systemInstruction tools toolConfig functionDeclarations computerUse serviceTier "
        "generationConfig maxOutputTokens candidateCount responseModalities parts functionResponse inlineData fileData "
        f"mimeType data {' '.join((*_UNBOUNDED, *_STORED, *_TEXT_FIELDS))}",
        unread="role id name response",
        snake_case=True,
    )
    _tier_field = "serviceTier"

    def _read(self, fields: Json) -> None:
        names = self._names
        self._refuse_other_model(fields)
        self._read_config(names.of(fields.get("generationConfig"), "generationConfig"))
        self._read_tier(fields)
        if any(is_set(fields.get(name)) for name in _STORED):
            self._input.add_unseen()
        for tool in names.each(fields.get("tools")):
            for kind, settings in tool.items():
                if kind == "computerUse":
                    self._input.add_hidden(BUILT_IN_TOOL_TOKENS)
                elif kind != "functionDeclarations" and settings is not None:
                    self._add_server_tool(kind, settings)
        for name in ("systemInstruction", "contents"):
            for content in names.each(fields.get(name)):
                self._read_parts(content)
        if b'"thought_signature"' in self._data:  # A count allows for a signature only in its usual spelling.
            self._input.is_countable = False

    def _changes(self, route: Route, cap: int) -> Json:
        return {} if cap == self._cap else {"generationConfig": {"maxOutputTokens": cap}}

    def _read_config(self, config: Json) -> None:
        self._cap = whole_number(config, "maxOutputTokens", 1, may_be_text=True)
        self._set_choices(whole_number(config, "candidateCount", 0, may_be_text=True))
        self._refuse_any(config, _UNBOUNDED)
        self._refuse_media_output("responseModalities", config.get("responseModalities"))

    def _read_parts(self, holder: Json) -> None:
        names = self._names
        for part in names.each(holder.get("parts")):
            if _TEXT_FIELDS.issuperset(part):
                continue
            if response := names.of(part.get("functionResponse"), "functionResponse"):
                self._read_parts(response)
            media = [name for name in ("inlineData", "fileData") if part.get(name) is not None]
            for name in media:
                self._read_media(names.of(part[name], name), is_inline=name == "inlineData")
            if not (response or media or part.get("text") is not None or part.get("functionCall")):
                self._input.add_unseen()

    def _read_media(self, media: Json, *, is_inline: bool) -> None:
        media_type = text(media, "mimeType").lower()
        self._input.is_countable = (
            False  # Gemini has counted an image as 258 tokens, and then billed each of its tiles.
        )
        if is_inline:
            self._input.add_image(media_type, text(media, "data"))
        else:
            self._input.add_unseen()
        if not media_type.startswith(_SILENT):
            self._needs.add_audio()
