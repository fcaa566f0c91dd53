"""The web searches and the citations of one reply. They are extras, so one of an unknown shape is passed over."""

from collections.abc import Iterable
from typing import Any

from actors.messages import Citation, Search, clean_text
from orchestrator.providers.decoders.limits import Limits
from orchestrator.providers.wire_json import Json


class Findings:
    """What a reply has shown of the web so far. A citation that is told twice is kept once."""

    __slots__ = ("_limits", "citations", "searches")

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.searches: list[Search] = []
        self.citations: dict[Citation, None] = {}

    def add_search(self, query: object, pages: object = None) -> Search:
        """Record a search. `pages` are objects that have a `url`."""
        urls = dict.fromkeys(filter(None, (_web_address(page.get("url")) for page in objects(pages))))
        self._limits.keep(list(urls))
        self.searches.append(search := Search(_text(query), tuple(urls)))
        return search

    def cite(self, url: object, title: object = "", cited_text: object = "") -> None:
        if address := _web_address(url):
            citation = Citation(address, _text(title), _text(cited_text))
            if citation not in self.citations:
                self.citations[self._limits.keep(citation)] = None

    def cite_all(self, sources: object) -> None:
        """Take a list of addresses, or of objects with one: as they are, or as Chat Completions wraps them."""
        for source in sources if isinstance(sources, list) else ():
            if not isinstance(source, dict):
                self.cite(source)
                continue
            page = member(source, "url_citation") or source
            words = page.get("cited_text") or page.get("content") or page.get("snippet")
            self.cite(page.get("url") or page.get("link"), page.get("title"), words)


def objects(value: object) -> Iterable[Json]:
    """The objects in what should be a list of them."""
    return (each for each in value if isinstance(each, dict)) if isinstance(value, list) else ()


def member(value: Any, name: str) -> Json:
    """The object that should be under this name, or else an empty one."""
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, dict) else {}


def _text(value: object) -> str:
    return clean_text(value) if isinstance(value, str) else ""


def _web_address(value: object) -> str:
    """The value if it is an HTTP or HTTPS URL, or else "". Applications make links of these."""
    url = _text(value).strip()
    return url if url[:8].lower().startswith(("http://", "https://")) and url.isprintable() else ""
