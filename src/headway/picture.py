"""A picture, and where it lies among a sequence's tokens."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file's bytes. Two pictures have the same placeholder tokens, so whatever shares work goes by `key`."""

    key: str  # a hash of `data`
    data: bytes = field(compare=False, repr=False)  # empty if the journal has lost its file

    @classmethod
    def of(cls, data: bytes) -> Picture:
        return cls(hashlib.sha256(data).hexdigest()[:32], data)

    def __str__(self) -> str:
        return f"<picture {self.key}>"

    def open(self) -> Image.Image:
        """Return the picture upright and in RGB, with anything transparent on white."""
        image = _in_8_bits(ImageOps.exif_transpose(Image.open(io.BytesIO(self.data), formats=FORMATS)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")

    def data_url(self) -> str:
        """Return it as a PNG or JPEG in which any server sees the pixels that `open` gives."""
        image = Image.open(io.BytesIO(self.data), formats=FORMATS)
        plain = image.format in ("PNG", "JPEG") and image.mode == "RGB" and not image.has_transparency_data
        if plain and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return data_url(self.data, str(image.format))
        return data_url(png_of(self.open()), "png")


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def png_of(image: Image.Image) -> bytes:
    """Return a PIL image as a file, upright and with 8 bits a channel."""
    upright = _in_8_bits(ImageOps.exif_transpose(image))
    if upright.mode not in _PNG_MODES:
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    file = io.BytesIO()
    upright.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, as in X-rays and depth maps. Pillow would clip it, to nearly all white."""
    if not image.mode.startswith("I;16"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


class PlacedPicture(NamedTuple):
    """A picture in a sequence. `start` is its first placeholder token, and `stop` is just past its last.

    Tokens of text may lie between the two, such as the labels of a large picture's tiles.
    """

    picture: Picture
    start: int
    stop: int


Pictures = tuple[PlacedPicture, ...]  # in the order of the sequence


def shifted(pictures: Iterable[PlacedPicture], by: int) -> Pictures:
    """Return the pictures as they lie when this many more tokens come before them."""
    return tuple(PlacedPicture(picture, start + by, stop + by) for picture, start, stop in pictures)


def between(pictures: Iterable[PlacedPicture], start: int, stop: int) -> Pictures:
    """Return the pictures that lie wholly in a stretch of their sequence, counted from its start."""
    return shifted((placed for placed in pictures if start <= placed.start and placed.stop <= stop), -start)
