"""Small copies of the pictures that the report page shows."""

from __future__ import annotations

import io

from headway.picture import Picture, data_url

_LONGEST_SIDE = 384  # pixels
_SMALL_FILE = 12_000  # bytes


def thumbnail(picture: Picture) -> str | None:
    """Return a small copy of a picture as a data URL, or None if the journal has lost it.

    It is a PNG, which keeps a drawing sharp, unless that would be large.
    """
    if not picture.data:
        return None
    image = picture.open()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    for kind, options in (("PNG", {}), ("JPEG", {"quality": 75})):
        file = io.BytesIO()
        image.save(file, kind, **options)
        if file.tell() <= _SMALL_FILE:
            break
    return data_url(file.getvalue(), kind)
