"""A picture, and where it lies among a sequence's tokens."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image, ImageOps


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file's bytes. Two pictures have the same placeholder tokens, so whatever shares work goes by `key`."""

    key: str  # a hash of `data`
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> Picture:
        return cls(hashlib.sha256(data).hexdigest()[:32], data)

    def open(self) -> Image.Image:
        """Return the picture upright and in RGB, with anything transparent on white."""
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(self.data)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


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
