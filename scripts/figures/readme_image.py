"""Draw the image at the top of the README, using the bundled model with default options.

python scripts/figures/readme_image.py
"""

from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageOps

import multibox

IMAGE_NAMES = ("astronaut.png", "chelsea.png", "motorcycle_left.png")
HEIGHT, GAP = 280, 6  # pixels

if __name__ == "__main__":
    detector, panels = multibox.load(), []
    for name in IMAGE_NAMES:
        image = Image.open(str(files("skimage") / "data" / name))
        image = ImageOps.contain(image, (10 * HEIGHT, HEIGHT), Image.Resampling.LANCZOS)
        panels.append(detector.predict(image).draw(image))
    strip = Image.new("RGB", (sum(panel.width + GAP for panel in panels) - GAP, HEIGHT), "white")
    left = 0
    for panel in panels:
        strip.paste(panel, (left, 0))
        left += panel.width + GAP
    strip.save(Path(__file__).parents[2] / "docs" / "found.jpg", quality=88)
