"""The example image at network input size, and SVG panels for drawing boxes on it."""

from base64 import b64encode
from dataclasses import dataclass
from importlib.resources import files
from io import BytesIO
from xml.etree.ElementTree import Element

import torch
from PIL import Image, ImageEnhance
from svg import WIDTH, add_element, add_text, create_figure
from torch import Tensor

from multibox.training.data.targets import Targets, concat_targets

# From the Middlebury 2014 stereo benchmark. `_BOX` is model-labeled, in normalized xyxy.
IMAGE = Image.open(str(files("skimage") / "data" / "motorcycle_left.png")).convert("RGB")
_BOX = torch.tensor([0.124, 0.148, 0.924, 0.900])
_FILL_COLOR = (124, 116, 104)  # the ImageNet mean, which pads SSD's zoom-out augmentation

MARGIN, _GAP, _CAPTION_HEIGHT = 16, 14, 50


@dataclass(frozen=True)
class Scene:
    """The example image on a square network input, optionally zoomed out."""

    side: int  # in input pixels
    zoom: float = 1.0
    offset: tuple[float, float] = (0.0, 0.0)  # top left of the image, as a fraction of `side`

    @property
    def box(self) -> Tensor:
        """The motorcycle's xyxy box in input pixels, with shape (4,)."""
        return (_BOX * self.zoom + torch.tensor(self.offset * 2)) * self.side

    def make_targets(self, label: int = 0) -> Targets:
        return concat_targets([self.box[None]], [torch.tensor([label])])

    def render(self) -> Image.Image:
        canvas = Image.new("RGB", (self.side, self.side), _FILL_COLOR)
        image_side = round(self.side * self.zoom)
        left, top = (round(fraction * self.side) for fraction in self.offset)
        canvas.paste(IMAGE.resize((image_side, image_side)), (left, top))
        return canvas


@dataclass(frozen=True)
class Panel:
    """A drawing area. Coordinates are in input pixels, and line widths in SVG units."""

    element: Element
    scale: float

    def draw_boxes(self, corners: Tensor, color: str, width: float = 1.5, **style: object) -> None:
        group = add_element(
            self.element, "g", stroke=color, stroke_width=width, **{"fill": "none"} | style
        )
        for x0, y0, x1, y1 in (corners.reshape(-1, 4) * self.scale).tolist():
            add_element(group, "rect", x=x0, y=y0, width=x1 - x0, height=y1 - y0)

    def draw_points(self, points: Tensor, color: str, radius: float = 2.5) -> None:
        group = add_element(self.element, "g", fill=color, stroke="black", stroke_width=0.6)
        for x, y in (points.reshape(-1, 2) * self.scale).tolist():
            add_element(group, "circle", cx=x, cy=y, r=radius)

    def draw_line(self, start: Tensor, end: Tensor, color: str) -> None:
        x1, y1, x2, y2 = (torch.cat([start, end]) * self.scale).tolist()
        add_element(self.element, "line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=color, stroke_width=2)

    def draw_grid(self, cell_count: int, step: float) -> None:
        end = cell_count * step * self.scale
        positions = (cell * step * self.scale for cell in range(1, cell_count))
        lines = "".join(
            f"M{position:.1f} 0V{end:.1f}M0 {position:.1f}H{end:.1f}" for position in positions
        )
        add_element(self.element, "path", d=lines, stroke="white", stroke_width=0.6, opacity=0.45)

    def draw_label(self, box: Tensor, label: str, color: str) -> None:
        """Draw `label` inside the bottom left corner of `box`."""
        x, y = float(box[0]) * self.scale, float(box[3]) * self.scale - 17
        add_element(
            self.element, "rect", x=x, y=y, width=7.0 * len(label) + 8, height=17, fill=color
        )
        style = "fill: black; font-size: 12px"
        add_element(self.element, "text", x=x + 4, y=y + 13, style=style).text = label


class PanelGrid:
    """A figure of equal square panels, each with a title and a subtitle below it."""

    def __init__(self, columns: int, rows: int = 1) -> None:
        self.side = (WIDTH - 2 * MARGIN - (columns - 1) * _GAP) / columns
        self.figure = create_figure(round(MARGIN + rows * (self.side + _CAPTION_HEIGHT)))
        self._columns, self._panel_count = columns, 0
        self._definitions = add_element(self.figure, "defs")
        self._image_ids: dict[Scene, str] = {}

    def add_area(self, title: str, subtitle: str) -> Element:
        """Add the next panel, and return its empty area, whose origin is at the top left."""
        row, column = divmod(self._panel_count, self._columns)
        self._panel_count += 1
        x, y = MARGIN + column * (self.side + _GAP), MARGIN + row * (self.side + _CAPTION_HEIGHT)
        add_text(self.figure, x, y + self.side + 19, title, "title")
        add_text(self.figure, x, y + self.side + 36, subtitle, "note")
        return add_element(self.figure, "svg", x=x, y=y, width=self.side, height=self.side)

    def add_panel(self, scene: Scene, title: str, subtitle: str) -> Panel:
        area = self.add_area(title, subtitle)
        add_element(area, "use", href=f"#{self._embed_image(scene)}")
        return Panel(area, self.side / scene.side)

    def _embed_image(self, scene: Scene) -> str:
        """Embed `scene` once, dimmed so that thin lines are visible, and return its id."""
        if scene not in self._image_ids:
            self._image_ids[scene] = f"image{len(self._image_ids)}"
            high_resolution = Scene(round(1.8 * self.side), scene.zoom, scene.offset).render()
            dimmed = ImageEnhance.Brightness(
                ImageEnhance.Color(high_resolution).enhance(0.7)
            ).enhance(0.68)
            dimmed.save(jpeg := BytesIO(), "JPEG", quality=76, optimize=True)
            add_element(
                self._definitions,
                "image",
                id=self._image_ids[scene],
                width=self.side,
                height=self.side,
                href=f"data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}",
            )
        return self._image_ids[scene]
