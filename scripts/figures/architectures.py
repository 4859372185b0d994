"""Draw a diagram of each architecture from the `DIAGRAMS` table.

    python scripts/figures/architectures.py

Each row maps a caption to its cells. A number is a feature map of that size, a word is a block of
layers, and `.` is an empty cell. The prefix `+` marks layers that the architecture introduces, and
`=` marks the backbone. Each trailing `*` is a detection head. `arrows` lists comma-separated paths
through the cells, where `b2` means row b, column 2.
"""

from itertools import pairwise
from math import hypot, log2
from textwrap import wrap
from typing import NamedTuple
from xml.etree.ElementTree import Element

from svg import WIDTH, add_element, add_text, create_figure, save_figure


class Diagram(NamedTuple):
    rows: dict[str, str]
    arrows: str


DIAGRAMS = {
    "ssd": Diagram(
        {"VGG-16, extra layers": "=38 =19* +10* +5* +3* +1*", "L2 norm": "+38*"},
        "a0 a1 a2 a3 a4 a5, a0 b0",
    ),
    "ssdlite": Diagram(
        {"MobileNetV3, separable extra layers": "+20* +10* +5* +3* +2* +1*"},
        "a0 a1 a2 a3 a4 a5",
    ),
    "dssd": Diagram(
        {
            "ResNet-101, extra layers": "=40 =20 10 5 3 1",
            "Deconvolve, multiply": "+40 +20 +10 +5 +3",
            "Prediction modules": "+40* +20* +10* +5* +3* +1*",
        },
        "a0 a1 a2 a3 a4 a5 b4 b3 b2 b1 b0, a0 b0 c0, a1 b1 c1, a2 b2 c2, a3 b3 c3, a4 b4 c4, a5 c5",
    ),
    "fssd": Diagram(
        {
            "VGG-16, an extra layer": "=38 =19 10",
            "Resize, concatenate, normalize": "+38",
            "New feature pyramid": "+38* +19* +10* +5* +3* +1*",
        },
        "a0 a1 a2 b0, a1 b0, a0 b0 c0 c1 c2 c3 c4 c5",
    ),
    "refinedet": Diagram(
        {
            "Stage 1: objectness, refined priors": "=40* =20* =10* 5*",
            "Stage 2: classes, final boxes": "+40* +20* +10* +5*",
        },
        "a0 a1 a2 a3 b3 b2 b1 b0, a0 b0, a1 b1, a2 b2",
    ),
    "rfbnet": Diagram(
        {
            "VGG-16": "=38 =19",
            "Receptive field blocks": "+38* +19* +10* +5* 3* 1*",
            "Inside a block, branch 1": ". +1x1 . . +dilate_2",
            "Branch 2": "in +1x1 +3x3 . +dilate_3 concat,_add",
            "Branch 3": ". +1x1 +3x3 +3x3 +dilate_5",
        },
        "a0 a1 b1 b2 b3 b4 b5, a0 b0, d0 c1 c4 d5, d0 d1 d2 d4 d5, d0 e1 e2 e3 e4 d5",
    ),
    "m2det": Diagram(
        {
            "VGG-16": "=40 =20",
            "Concatenate, then U-modules of six maps each": "40 +U_1 +U_2 +… +U_7 +U_8",
            "Concatenate by scale, channel attention": ". . +SFAM",
            "Multi-level feature maps": "+40* +20* +10* +5* +3* +1*",
        },
        "a0 a1 b0, a0 b0 b1 b2 b3 b4 b5 c2, b1 c2, b2 c2, b3 c2, b4 c2, "
        "c2 d0, c2 d1, c2 d2, c2 d3, c2 d4, c2 d5",
    ),
    "pelee": Diagram(
        {
            "PeleeNet, extra layers": "+19 +10 5 3 1",
            "Residual blocks": "+19** +10* +5* +3* +1*",
        },
        "a0 a1 a2 a3 a4 b4, a0 b0, a1 b1, a2 b2, a3 b3",
    ),
    "nano": Diagram(
        {
            "MobileNetV4": "=40 =20 =10",
            "Pooled context, top-down": "+40* +20 +10",
            "Bottom-up": ". +20* +10* +5*",
        },
        "a0 a1 a2 b2 b1 b0, a0 b0, a1 b1 c1, b1 c2, b2 c2 c3",
    ),
}

_FILLS = {"=": "var(--gray)", "": "var(--blue)", "+": "var(--orange)"}
_LEGEND = {"=": "backbone", "": "other layers", "+": "new layers"}
_FIRST_COLUMN_X, _COLUMN_PITCH, _ROW_PITCH, _FIRST_ROW_Y = 246, 92, 78, 46


class Node(NamedTuple):
    x: float  # center coordinates
    y: float
    label: str
    fill: str
    head_count: int

    @property
    def size(self) -> tuple[float, float]:
        if self.label.isdecimal():
            side = 24 + 5.5 * log2(int(self.label))
            return side, side
        return max(44, 7 * len(self.label) + 10), 28

    def get_edge_point(self, other: Node) -> tuple[float, float]:
        """Return the point just outside this node on the line to the center of `other`."""
        (width, height), dx, dy = self.size, other.x - self.x, other.y - self.y
        fraction = 1 / max(2 * abs(dx) / width, 2 * abs(dy) / height) + 3 / hypot(dx, dy)
        return self.x + fraction * dx, self.y + fraction * dy


def parse_nodes(diagram: Diagram) -> dict[str, Node]:
    nodes = {}
    for row, cells in enumerate(diagram.rows.values()):
        for column, cell in enumerate(cells.split()):
            if cell != ".":
                nodes[f"{'abcde'[row]}{column}"] = Node(
                    x=_FIRST_COLUMN_X + column * _COLUMN_PITCH,
                    y=_FIRST_ROW_Y + row * _ROW_PITCH,
                    label=cell.strip("=+*").replace("_", " "),
                    fill=_FILLS.get(cell[0], _FILLS[""]),
                    head_count=cell.count("*"),
                )
    return nodes


def draw_diagram(diagram: Diagram) -> Element:
    height = _FIRST_ROW_Y + len(diagram.rows) * _ROW_PITCH - 6
    figure, nodes = create_figure(height), parse_nodes(diagram)
    arrowhead = add_element(
        figure, "marker", id="tip", viewBox="0 0 6 6", refX=5, refY=3, orient="auto"
    )
    arrowhead.attrib |= {"markerWidth": "5", "markerHeight": "5"}
    add_element(arrowhead, "path", d="M0 0L6 3L0 6Z", fill="var(--muted)")
    for row, caption in enumerate(diagram.rows):
        lines = wrap(caption, 24)
        for line_index, line in enumerate(lines):
            add_text(
                figure,
                18,
                _FIRST_ROW_Y + row * _ROW_PITCH + 13 + 17 * (line_index - len(lines) / 2),
                line,
            )
    arrows = add_element(
        figure, "g", stroke="var(--muted)", stroke_width=1.4, marker_end="url(#tip)"
    )
    for path in diagram.arrows.split(","):
        for start, end in pairwise(nodes[name] for name in path.split()):
            (x1, y1), (x2, y2) = start.get_edge_point(end), end.get_edge_point(start)
            add_element(arrows, "line", x1=x1, y1=y1, x2=x2, y2=y2)
    for node in nodes.values():
        _draw_node(figure, node)
    _draw_legend(figure, height - 16)
    return figure


def _draw_node(figure: Element, node: Node) -> None:
    width, height = node.size
    left, top = node.x - width / 2, node.y - height / 2
    radius = 4 if node.label.isdecimal() else 14
    add_element(
        figure, "rect", x=left, y=top, width=width, height=height, rx=radius, fill=node.fill
    )
    add_text(figure, node.x, node.y + 4.5, node.label, anchor="middle")
    for head in range(node.head_count):
        _draw_head(figure, left + width, top + height - 14 * head)


def _draw_head(figure: Element, x: float, y: float) -> None:
    outline = {"stroke": "var(--background)", "stroke_width": 2}
    add_element(figure, "circle", cx=x, cy=y, r=6.5, fill="var(--green)", **outline)


def _draw_legend(figure: Element, y: float) -> None:
    x = WIDTH - 420
    for prefix, label in _LEGEND.items():
        add_element(figure, "rect", x=x, y=y - 10, width=12, height=12, rx=2, fill=_FILLS[prefix])
        add_text(figure, x + 18, y, label, "note")
        x += 42 + 6 * len(label)
    _draw_head(figure, x + 6, y - 4)
    add_text(figure, x + 18, y, "head", "note")


if __name__ == "__main__":
    for name, diagram in DIAGRAMS.items():
        save_figure(draw_diagram(diagram), name)
