"""Read a picture from wherever a row, a tool or an agent has it, and check that it is whole and of a sane size."""

from __future__ import annotations

import base64
import io
import os
import re
import stat
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import Image, UnidentifiedImageError

from headway.config.agents import address
from headway.errors import InputError
from headway.picture import FORMATS, Picture, png_of
from headway.runtime import http, waiting
from headway.utils.text import shorten, summarize

LARGEST_FILE = 32 << 20
MOST_PIXELS = 64_000_000

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")  # where a part or a struct has its picture
_BASE64 = re.compile(r"data:[^,]{0,200};base64,|(?=/9j/|iVBORw0KGgo|UklGR|R0lGOD)")  # a data URL, or a bare file
_REMEMBERED = 100_000  # pictures that are not decoded again if another row has them too
_TOO_LARGE = f"is over {LARGEST_FILE >> 20} MB. Scale it down."


class PictureError(Exception):
    """A picture cannot be used. The message completes "The picture ...", and says what to do."""


@dataclass(frozen=True, slots=True)
class Urls:
    """Whether pictures may be downloaded, and how many seconds each may take."""

    allowed: bool = False
    seconds: float = 0.0


def is_picture_part(part: object) -> bool:
    """Return whether a part of a message stands for a picture, as TRL, transformers or OpenAI write one."""
    if not isinstance(part, dict):
        return False
    if part.get("type"):
        return part["type"] in _PART_TYPES
    return not part.get("text") and any(part.get(key) is not None for key in ("image", "image_url"))


def is_only_a_picture(value: object) -> bool:
    """Return whether a value is a PIL image, or an image part with a picture and nothing else, unlike a search hit."""
    if not isinstance(value, dict):
        return isinstance(value, Image.Image)
    known_keys = value.keys() <= {"type", "detail", *_SOURCE_KEYS}
    return value.get("type") in _PART_TYPES and known_keys and source_of(value) is not None


def source_of(value: Any) -> Any:
    """Return the path, URL, bytes or PIL image in a part or a `{"bytes", "path"}` struct, or None if it has none."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _SOURCE_KEYS if value.get(key) is not None), None)
    return value


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


class PictureReader:
    """Reads and checks pictures. It blocks, so the controller uses it in a thread."""

    def __init__(self, urls: Urls) -> None:
        self._urls = urls
        self._checked: set[str] = set()
        self.folder = Path()  # where relative paths begin
        self.files_read: list[Path] = []  # since the caller last cleared it

    def read(self, value: object) -> Picture:
        """Return the picture that a value holds or names. Raises PictureError."""
        source = source_of(value)
        try:
            picture = Picture.of(self._bytes_of(source))
            if picture.key not in self._checked:
                _check(picture)
        except PictureError as error:
            raise PictureError(f"{_name_of(source)} {error}".strip()) from None
        if len(self._checked) == _REMEMBERED:
            self._checked.clear()
        self._checked.add(picture.key)
        return picture

    def _bytes_of(self, source: object) -> bytes:
        if isinstance(source, bytes | bytearray):
            return bytes(source)
        if isinstance(source, Image.Image):
            return _encoded(source)
        if isinstance(source, os.PathLike):
            return self._file(os.fspath(source))
        if not isinstance(source, str):
            raise PictureError(f"is {shorten(str(source), 60)}. Give a path, bytes, a data URL or a PIL image.")
        if found := _BASE64.match(source):
            return _decoded(source[found.end() :])
        if is_url(source):
            return self._download(source)
        return self._file(unquote(urlsplit(source).path) if source.startswith("file://") else source)

    def _file(self, name: str) -> bytes:
        path = (self.folder / os.path.expanduser(name)).absolute()
        try:
            found = path.stat()
            if not stat.S_ISREG(found.st_mode):  # reading a pipe or a device might never end
                raise PictureError("is not a file. Give the path of an image file.")
            if found.st_size > LARGEST_FILE:
                raise PictureError(_TOO_LARGE)
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise PictureError(
                f"cannot be read at {shorten(str(path), 300)} ({cause}). Put it there, or correct its path."
            ) from None
        self.files_read.append(path)
        return data

    def _download(self, url: str) -> bytes:
        import httpx

        if not self._urls.allowed:
            raise PictureError("is a URL. To let headway download it, set images.urls = true.")
        seconds = self._urls.seconds

        async def download() -> bytes:
            return await waiting.wait(_get(url), what="a picture", whom=_name_of(url), seconds=seconds)

        try:
            return waiting.run(download())
        except waiting.OverdueError:
            raise PictureError(
                f"did not arrive in {seconds:.1f} s. If it is only slow, raise deadlines.stall."
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, InputError) as error:
            raise PictureError(f"cannot be downloaded ({summarize(error)}). Check its URL and the network.") from None


async def _get(url: str) -> bytes:
    data = bytearray()
    async with http.client(url, follow_redirects=True, timeout=None) as client, client.stream("GET", url) as response:
        if response.status_code != 200:
            raise PictureError(f"cannot be downloaded: its server answered {response.status_code}. Check its URL.")
        async for piece in response.aiter_bytes():
            data += piece
            if len(data) > LARGEST_FILE:
                raise PictureError(_TOO_LARGE)
    return bytes(data)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise PictureError(f"is not valid base64 ({error}). Encode it again.") from None


def _encoded(image: Image.Image) -> bytes:
    _check_pixels(image)
    try:
        return png_of(image)
    except Exception as error:
        raise PictureError(f"is damaged ({summarize(error)}). Replace it.") from None


def _check(picture: Picture) -> None:
    """Raise PictureError unless the whole picture decodes. Its size is checked first, from its header."""
    if len(picture.data) > LARGEST_FILE:
        raise PictureError(_TOO_LARGE)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(picture.data), formats=FORMATS)
        _check_pixels(image)
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
    except PictureError:
        raise
    except Image.DecompressionBombError:
        raise PictureError(f"has over {MOST_PIXELS // 10**6} million pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise PictureError(f"is damaged, or is none of {', '.join(FORMATS)}. Replace it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise PictureError(f"is damaged ({summarize(error)}). Replace it.") from None


def _check_pixels(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise PictureError("has 32 bits a pixel, whose range is not known. Scale it to 8 or 16 bits.")
    if image.width * image.height > MOST_PIXELS:
        raise PictureError(
            f"has {image.width} x {image.height} pixels, over {MOST_PIXELS // 10**6} million. Scale it down."
        )


def _name_of(source: object) -> str:
    """Return a picture's path or URL for a message, or nothing if it was given as data."""
    if not isinstance(source, str | os.PathLike) or _BASE64.match(str(source)):
        return ""
    try:
        return shorten(address(str(source)) if is_url(source) else str(source), 200)
    except ValueError:  # not a valid URL
        return ""
