"""A message's content: a string, or where it holds pictures a list of parts, as in TRL.

A part is `{"type": "text", "text": ...}` or `{"type": "image", "image": Picture}`. Content without a picture is always
a string, which is what most chat templates expect.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from headway.picture import Picture
from headway.utils.progress import tick

Content = str | list[dict[str, Any]]
Piece = str | Picture

TAG = "<image>"  # where a picture goes in a text, as verl and ms-swift mark it
SHOWN = "[picture]"  # in place of a picture, where people read only text
PICTURE_COLUMNS = ("images", "image")  # the first that holds any is the one that the model sees


def of(pieces: Iterable[Piece]) -> Content:
    """Return the content that these texts and pictures make."""
    parts: list[dict[str, Any]] = []
    for is_text, run in itertools.groupby(pieces, key=lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += [{"type": "image", "image": picture} for picture in run]
        elif text := "".join(map(str, run)):
            parts.append({"type": "text", "text": text})
    if any(part["type"] == "image" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)


def pieces_of(content: Content | None) -> list[Piece]:
    if not isinstance(content, list):
        return [content or ""]
    return [part["image"] if part["type"] == "image" else part["text"] for part in content]


def joined(*contents: Content | None) -> Content:
    return of(piece for content in contents for piece in pieces_of(content))


def with_text(content: Content | None, change: Callable[[str], str]) -> Content:
    """Return the content with each of its texts changed."""
    return of(change(piece) if isinstance(piece, str) else piece for piece in pieces_of(content))


def text_of(content: Content | None, picture: str = "") -> str:
    """Return the content as a string, with `picture` in place of each picture."""
    return "".join(piece if isinstance(piece, str) else picture for piece in pieces_of(content))


def as_text(messages: Sequence[dict[str, Any]], picture: str = "") -> list[dict[str, Any]]:
    """Return the messages with `picture` written in place of each picture."""
    return [
        message | {"content": text_of(message["content"], picture)} if pictures_in([message]) else message
        for message in messages
    ]


def pictures_in(messages: Iterable[Mapping[str, Any]]) -> list[Picture]:
    """Return the pictures of some messages, in order."""
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part["image"] for part in parts if isinstance(part, dict) and isinstance(part.get("image"), Picture)]


def pictures_of_row(row: Mapping[str, Any]) -> list[Picture]:
    """Return the pictures in a checked row's `images` or `image`."""
    for name in PICTURE_COLUMNS:
        value = row.get(name)
        if pictures := [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Picture)]:
            return pictures
    return []


def at_tags(text: str, pictures: Sequence[Picture]) -> Content:
    """Return a text with the pictures in place of its tags. Those for which it has no tag go before it."""
    first, *rest = text.split(TAG, len(pictures))
    untagged = len(pictures) - len(rest)
    pieces: list[Piece] = [*pictures[:untagged], first]
    for picture, after in zip(pictures[untagged:], rest, strict=True):
        pieces += [picture, after]
    return of(pieces)


def replacing_pictures(value: Any, change: Callable[[Picture], Any]) -> Any:
    """Return plain data with each picture in it changed, however deep it lies."""
    if type(value) is dict:
        return {key: replacing_pictures(inner, change) for key, inner in value.items()}
    if type(value) is list:
        return [replacing_pictures(inner, change) for inner in value]
    return change(value) if isinstance(value, Picture) else value


def with_pil_images(value: Any) -> Any:
    """Return plain data as the user's code gets it: with a PIL image of its own for each picture in it."""
    decode = functools.cache(Picture.open)
    return replacing_pictures(value, lambda picture: decode(picture).copy())


def as_openai(content: Content) -> Content:
    """Return the content as the OpenAI API takes it."""
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if part["type"] == "image":
            parts.append({"type": "image_url", "image_url": {"url": part["image"].data_url()}})
            tick()
        else:
            parts.append(part)
    return parts
