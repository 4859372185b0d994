"""A minimal SVG writer for the manual's figures, which support light and dark themes."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

FIGURE_DIRECTORY = Path(__file__).parents[2] / "docs" / "figures"
WIDTH = 760  # pixels; about the width of the manual's text column

# Each figure has an opaque background, so it is legible even if the page uses the other theme.
_STYLE = """
:root { --background: #f6f8fa; --foreground: #1f2328; --muted: #59636e; --gray: #dde2e8;
  --blue: #b9dcff; --orange: #ffc98a; --green: #1a7f37 }
@media (prefers-color-scheme: dark) {
  :root { --background: #161b22; --foreground: #f0f3f6; --muted: #a5aeb8; --gray: #39414b;
    --blue: #1c4f86; --orange: #8f4d08; --green: #4ac26b } }
text { font-family: system-ui, "Segoe UI", Helvetica, Arial, sans-serif; font-size: 13px;
  fill: var(--foreground) }
.title { font-size: 14px; font-weight: 600 }
.note { font-size: 12px; fill: var(--muted) }
"""


def add_element(parent: Element, tag: str, **attributes: object) -> Element:
    """Append a child element. `stroke_width` maps to `stroke-width`, and `class_` to `class`."""
    return SubElement(
        parent,
        tag,
        {
            name.rstrip("_").replace("_", "-"): (
                f"{round(value, 2):g}" if isinstance(value, float) else str(value)
            )
            for name, value in attributes.items()
        },
    )


def add_text(
    parent: Element, x: float, y: float, content: str, css_class: str = "", anchor: str = "start"
) -> None:
    add_element(parent, "text", x=x, y=y, class_=css_class, text_anchor=anchor).text = content


def create_figure(height: int) -> Element:
    figure = Element(
        "svg",
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {height}",
        width=str(WIDTH),
        height=str(height),
    )
    add_element(figure, "style").text = _STYLE
    add_element(figure, "rect", width=WIDTH, height=height, rx=8, fill="var(--background)")
    return figure


def save_figure(figure: Element, name: str) -> None:
    indent(figure, "")
    ElementTree(figure).write(FIGURE_DIRECTORY / f"{name}.svg", "utf-8")
