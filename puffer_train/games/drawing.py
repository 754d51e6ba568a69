"""Paints the shapes that a game's `draw` lists."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from puffer_train.core.errors import UsageError
from puffer_train.games.interface import Shape
from puffer_train.render import Label, LabelledFrame

_LARGEST_SIDE = 4096
_FINE = 2  # Pillow does not smooth edges, so shapes are painted this much larger


def paint(shapes: Sequence[Shape], game: str) -> LabelledFrame:
    """A (height, width, 3) uint8 frame."""
    first = shapes[0] if shapes and shapes[0].kind == Shape.BACKGROUND else None
    if not first or not (1 <= first.x2 <= _LARGEST_SIDE and 1 <= first.y2 <= _LARGEST_SIDE):
        raise UsageError(
            f"`draw` of {game} must begin with canvas.background(width, height, color), "
            f"with sides from 1 to {_LARGEST_SIDE}."
        )
    image = Image.new("RGB", (round(first.x2) * _FINE, round(first.y2) * _FINE))
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        lengths = [_FINE * x for x in (shape.x, shape.y, shape.x2, shape.y2, shape.size)]
        # NaN fails this too. Pillow's time grows with a shape's size, even outside the picture.
        if all(abs(length) <= 16 * _LARGEST_SIDE for length in lengths):
            _paint_shape(pen, shape, *lengths)
    frame = np.array(image.reduce(_FINE)).view(LabelledFrame)
    texts = (Shape.TEXT, Shape.CENTERED_TEXT)
    frame.labels = [_label(shape) for shape in shapes if shape.kind in texts]
    frame.paint_without_labels = lambda: paint([s for s in shapes if s.kind not in texts], game)
    return frame


def _label(shape: Shape) -> Label:
    centred = shape.kind == Shape.CENTERED_TEXT
    text = shape.text.decode(errors="replace").replace("\n", " ")
    return Label(text, shape.x, shape.y + (0 if centred else shape.size / 2), centred, _rgb(shape))


def _rgb(shape: Shape) -> tuple[int, int, int]:
    return shape.color >> 16 & 255, shape.color >> 8 & 255, shape.color & 255


def _paint_shape(
    pen: ImageDraw.ImageDraw, shape: Shape, x: float, y: float, x2: float, y2: float, size: float
) -> None:
    color = _rgb(shape)
    if shape.kind == Shape.LINE:
        pen.line((x, y, x2, y2), color, max(1, round(size)))
    elif shape.kind in (Shape.TEXT, Shape.CENTERED_TEXT):
        font = _font(min(max(1, round(size)), _LARGEST_SIDE))
        anchor = "la" if shape.kind == Shape.TEXT else "mm"
        pen.text((x, y), _label(shape).text, color, font, anchor=anchor)
    else:
        if shape.kind == Shape.CIRCLE:
            x, y, x2, y2 = x - size, y - size, x + size, y + size
        (left, right), (top, bottom) = sorted((round(x), round(x2))), sorted((round(y), round(y2)))
        if left < right and top < bottom:
            fill = pen.ellipse if shape.kind == Shape.CIRCLE else pen.rectangle
            fill((left, top, right - 1, bottom - 1), color)


@lru_cache(maxsize=32)
def _font(height: int) -> Any:
    return ImageFont.load_default(height)
