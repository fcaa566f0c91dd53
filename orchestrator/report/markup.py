"""Building HTML so that text is escaped unless it was built here."""

from collections.abc import Iterable
from html import escape

from actors.cost import Cost
from orchestrator.report.wording import bounds, dollars


class Markup(str):
    """A piece of HTML that is safe as it stands."""

    __slots__ = ()


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """Build an element. `name` may carry classes, as in "div.card.wide". In attribute names, `_` becomes a hyphen."""
    element, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{element}{written}>{_joined(content)}</{element}>")


def percent(part: float) -> str:
    return f"{100 * part:.2f}%"


def cost_cell(cost: Cost) -> list[Content]:
    if cost.usd is None:
        return [tag("span.unknown", "unknown"), (tag("small", bound) for bound in bounds(cost).split(", "))]
    return [dollars(cost.usd, aligned=True)]


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Draw a legend from pairs of a CSS class and its meaning."""
    return tag("ul.legend", (tag("li", tag(f"i.{kind}"), meaning) for kind, meaning in entries))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(content)
    return "".join(map(_joined, content or ()))
