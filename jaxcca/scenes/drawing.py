"""A scene and its caption as a picture."""

import textwrap
from pathlib import Path
from typing import Any

from jaxcca._core.errors import InputError, optional
from jaxcca._core.types import StrPath
from jaxcca.scenes.clipart import HEIGHT, SCALES, WIDTH, Scene

_LINE = 24  # pixels
_SKY = 0  # the type that lies behind all others


def draw(scene: Scene, caption: str, pictures: StrPath) -> Any:
    """Draw a scene. It needs the extra `plot`.

    Args:
        scene: What to draw.
        caption: Goes underneath.
        pictures: The data set's Pngs folder.

    Returns:
        A Pillow image.
    """
    image, pen, font, operations = (optional(f"PIL.Image{part}", "plot") for part in ("", "Draw", "Font", "Ops"))

    def picture(name: str) -> Any:
        try:
            with image.open(Path(pictures, name)) as file:
                return file.convert("RGBA")
        except OSError as error:
            raise InputError(f"cannot read {Path(pictures, name)}; give the data set's Pngs folder") from error

    canvas = picture("background.png").convert("RGB").resize((WIDTH, HEIGHT))
    known = (item for item in scene.objects if item.name)
    for item in sorted(known, key=lambda item: (item.type != _SKY, -item.depth, item.type)):
        art = operations.scale(picture(item.file), SCALES[item.depth])
        art = operations.mirror(art) if item.flip else art
        canvas.paste(art, (round(item.x - art.width / 2), round(item.y - art.height / 2)), art)

    lines = textwrap.wrap(caption, 52)
    page = operations.expand(canvas, (0, 0, 0, _LINE * len(lines) + 12), "white")
    for row, line in enumerate(lines):
        pen.Draw(page).text((WIDTH / 2, HEIGHT + 6 + _LINE * row), line, "black", font.load_default(18), "ma")
    return page
