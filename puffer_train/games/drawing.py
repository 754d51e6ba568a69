"""Paints the shapes that a game's `draw` lists."""

import ctypes
import math
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFont

from puffer_train.core.errors import UsageError
from puffer_train.games.interface import Shape
from puffer_train.render import Label, LabelledFrame

_LARGEST_SIDE = 4096
_FINE = 2  # Pillow does not smooth edges, so shapes are painted this much larger
_TEXTS = (Shape.TEXT, Shape.CENTERED_TEXT)


def paint(
    shapes: Sequence[Shape], game: str, folder: Path = Path(), *, smooth: bool = True
) -> LabelledFrame:
    """A (height, width, 3) uint8 frame. The files of images are in `folder`."""
    first = shapes[0] if shapes and shapes[0].kind == Shape.BACKGROUND else None
    if not first or not (1 <= first.x2 <= _LARGEST_SIDE and 1 <= first.y2 <= _LARGEST_SIDE):
        raise UsageError(
            f"`draw` of {game} must begin with canvas.background(width, height, color), "
            f"with sides from 1 to {_LARGEST_SIDE}."
        )
    fine = _FINE if smooth else 1
    image = Image.new("RGB", (round(first.x2) * fine, round(first.y2) * fine))
    paint_on(image, shapes, folder, fine)
    frame = np.array(image.reduce(fine)).view(LabelledFrame)
    frame.labels = [_label(shape) for shape in shapes if shape.kind in _TEXTS]
    others = [shape for shape in shapes if shape.kind not in _TEXTS]
    frame.paint_without_labels = lambda: paint(others, game, folder, smooth=smooth)
    return frame


def paint_on(
    image: Image.Image, shapes: Sequence[Shape], folder: Path = Path(), fine: int = 1
) -> None:
    pen, outside = ImageDraw.Draw(image, "RGBA"), None
    for shape in shapes:
        lengths = [fine * x for x in (shape.x, shape.y, shape.x2, shape.y2, shape.size)]
        corners = [fine * x for x in shape.corners]
        # NaN fails this too. Pillow's time grows with a shape's size, even outside the picture.
        if not all(abs(length) <= 16 * _LARGEST_SIDE for length in lengths + corners):
            continue
        if shape.kind in (Shape.CLIP, Shape.END_OF_CLIP):
            if outside:
                before, box = outside
                before.paste(image.crop(box), box[:2])
                image.paste(before)
            outside = (image.copy(), _box(*lengths[:4])) if shape.kind == Shape.CLIP else None
        elif shape.kind == Shape.BACKGROUND and not shape.x2:
            image.paste(_rgba(shape)[: len(image.mode)], (0, 0, *image.size))
        elif shape.kind == Shape.IMAGE:
            _paint_image(image, shape, corners, folder)
        elif shape.kind == Shape.QUAD:
            _paint_quad(pen, shape, corners)
        else:
            _paint_shape(pen, shape, *lengths)


def load_image(file: Path) -> Image.Image:
    try:
        return _image_in(file, file.stat().st_mtime_ns)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"{file} cannot be read: {getattr(error, 'strerror', 0) or error}."
        ) from None


@lru_cache(maxsize=256)
def _image_in(file: Path, _written: int) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGBA")


def _label(shape: Shape) -> Label:
    centred = shape.kind == Shape.CENTERED_TEXT
    text = shape.text.decode(errors="replace").replace("\n", " ")
    middle = shape.y + (0 if centred else shape.size / 2)
    return Label(text, shape.x, middle, centred, _rgba(shape)[:3])


def _rgba(shape: Shape) -> tuple[int, int, int, int]:
    color = shape.color
    return color >> 16 & 255, color >> 8 & 255, color & 255, round(255 * (1 - shape.transparency))


def _box(x: float, y: float, x2: float, y2: float) -> tuple[int, int, int, int]:
    (left, right), (top, bottom) = sorted((round(x), round(x2))), sorted((round(y), round(y2)))
    return left, top, right, bottom


def _paint_shape(
    pen: ImageDraw.ImageDraw, shape: Shape, x: float, y: float, x2: float, y2: float, size: float
) -> None:
    color = _rgba(shape)
    if shape.kind == Shape.LINE:
        pen.line((x, y, x2, y2), color, max(1, round(size)))
    elif shape.kind in _TEXTS:
        font = _font(min(max(1, round(size)), _LARGEST_SIDE))
        anchor = "la" if shape.kind == Shape.TEXT else "mm"
        pen.text((x, y), _label(shape).text, color, font, anchor=anchor)
    else:
        if shape.kind == Shape.CIRCLE:
            x, y, x2, y2 = x - size, y - size, x + size, y + size
        left, top, right, bottom = _box(x, y, x2, y2)
        if left < right and top < bottom:
            fill = pen.ellipse if shape.kind == Shape.CIRCLE else pen.rectangle
            fill((left, top, right - 1, bottom - 1), color)


def _paint_quad(pen: ImageDraw.ImageDraw, shape: Shape, corners: list[float]) -> None:
    x, y, x2, y2, x3, y3, x4, y4 = corners
    if (y, x2, y3, x4) == (y2, x3, y4, x):  # a polygon would take a pixel more each way
        _paint_shape(pen, shape, x, y, x3, y3, 0)
    else:
        pen.polygon(corners, _rgba(shape))


def _paint_image(image: Image.Image, shape: Shape, corners: list[float], folder: Path) -> None:
    if shape.pixels:
        memory: Any = (ctypes.c_char * (4 * shape.columns * shape.rows)).from_address(shape.pixels)
        whole = Image.frombuffer("RGBA", (shape.columns, shape.rows), memory, "raw", "RGBA", 0, 1)
    else:
        whole = load_image(folder / os.fsdecode(shape.text))
    x, y, x2, y2, _, _, x4, y4 = corners
    area = (x2 - x) * (y4 - y) - (y2 - y) * (x4 - x)
    left, top = (max(0, math.floor(min(corners[axis::2]))) for axis in (0, 1))
    right, bottom = (min(image.size[axis], math.ceil(max(corners[axis::2]))) for axis in (0, 1))
    width, height = shape.x2 or whole.width, shape.y2 or whole.height
    source = _box(shape.x, shape.y, shape.x + abs(width), shape.y + abs(height))
    if abs(area) < 1e-3 or left >= right or top >= bottom or source[0] == source[2]:
        return
    part, mapping = whole.crop(source), list[float]()
    # From a pixel of the box to its share of each of the image's sides, and so to its pixel there.
    sides = ((y4 - y, x - x4, width, part.width), (y - y2, x2 - x, height, part.height))
    for by_x, by_y, signed, length in sides:
        scale = math.copysign(length, signed) / area
        start = scale * (by_x * (left - x) + by_y * (top - y)) + length * (signed < 0)
        mapping += [scale * by_x, scale * by_y, start]
    placed = part.transform((right - left, bottom - top), Image.Transform.AFFINE, mapping)
    if (tint := _rgba(shape)) != (255,) * 4:
        placed = ImageChops.multiply(placed, Image.new("RGBA", placed.size, tint))
    if image.mode == "RGBA":
        image.alpha_composite(placed, (left, top))
    else:
        image.paste(placed, (left, top), placed)


@lru_cache(maxsize=32)
def _font(height: int) -> Any:
    return ImageFont.load_default(height)
