"""A scene and its caption as a picture."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcca._core.errors import InputError, optional
from jaxcca._core.types import StrPath
from jaxcca.scenes.clipart import HEIGHT, SCALES, SKY, WIDTH, Scene

if TYPE_CHECKING:
    from PIL.Image import Image

_LINE_LENGTH = 52  # characters, which fit across the canvas
# These are in pixels.
_FONT_SIZE = 18
_LINE_HEIGHT = 24
_MARGIN = 6


def draw(scene: Scene, caption: str, pictures: StrPath) -> "Image":
    """Draw a scene. It needs the extra `plot`.

    Args:
        scene: What to draw.
        caption: The text to write underneath.
        pictures: The data set's Pngs folder.

    Returns:
        A Pillow image.
    """
    operations = optional("PIL.ImageOps", "plot")
    canvas = _read_picture(Path(pictures, "background.png")).convert("RGB").resize((WIDTH, HEIGHT))
    known = [item for item in scene.objects if item.name]
    # What is in the sky lies behind all else. The rest is drawn from far to near.
    for item in sorted(known, key=lambda item: (item.type != SKY, -item.depth, item.type)):
        picture = operations.scale(_read_picture(Path(pictures, item.file)), SCALES[item.depth])
        if item.flip:
            picture = operations.mirror(picture)
        corner = round(item.x - picture.width / 2), round(item.y - picture.height / 2)
        canvas.paste(picture, corner, mask=picture)

    lines = textwrap.wrap(caption, _LINE_LENGTH)
    page = operations.expand(canvas, (0, 0, 0, _LINE_HEIGHT * len(lines) + 2 * _MARGIN), "white")
    pen = optional("PIL.ImageDraw", "plot").Draw(page)
    font = optional("PIL.ImageFont", "plot").load_default(_FONT_SIZE)
    for row, line in enumerate(lines):
        top = HEIGHT + _MARGIN + _LINE_HEIGHT * row
        pen.text((WIDTH / 2, top), line, "black", font, anchor="ma")
    return page


def _read_picture(path: Path) -> "Image":
    try:
        with optional("PIL.Image", "plot").open(path) as file:
            return file.convert("RGBA")
    except OSError as error:
        raise InputError(f"cannot read {path}; give the data set's Pngs folder") from error
