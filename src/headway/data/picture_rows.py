"""Put a row's pictures into its prompt, from the row shapes of TRL, verl and ms-swift."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from headway import content
from headway.data import messages
from headway.data.pictures import PictureError, is_picture_part, source_of
from headway.picture import Picture
from headway.types import Message
from headway.utils.text import shorten

Read = Callable[[object], Picture]
_Pieces = list[content.Piece | None]  # of one message. None is a place for one of the column's pictures


class RowError(Exception):
    """A row's pictures cannot be used. The message follows the row's name and a colon."""


def with_pictures(row: dict[str, Any], prompt_column: str, read: Read) -> dict[str, Any]:
    """Return a row whose prompt is sound with a Picture for each picture, or the row itself if it has none.

    Messages get the column's pictures as parts. A text prompt stays as it is. Raises RowError.
    """
    prompt = row[prompt_column]
    parts = [part for part in _parts_of(prompt) if is_picture_part(part)]
    has_places = any(source_of(part) is None for part in parts)
    column = _picture_column(row, prompt_column, expected=has_places)
    if not (parts or column):
        return row

    pictures = []
    if column:
        given = row[column]
        items = given if isinstance(given, list | tuple) else [given]
        try:
            pictures = [_read(read, item, f'in "{column}"') for item in items if _holds_something(item)]
        except RowError as error:
            raise RowError(f"{error} If the model is not meant to see it, give that column another name.") from None
        row = row | {column: pictures if isinstance(given, list | tuple) else pictures[0]}
    if isinstance(prompt, str):
        if content.TAG in prompt:
            _require_equal(prompt.count(content.TAG), f"{content.TAG} tags", pictures)
        return row
    return row | {prompt_column: _filled(prompt, pictures, read)}


def why_incomplete(row: dict[str, Any], prompt_column: str) -> str | None:
    """Return why a row without pictures seems to have lost one, for when other rows have some. It follows its name."""
    prompt = messages.as_text(row[prompt_column])
    texts = [prompt] if isinstance(prompt, str) else [m.get("content") for m in prompt if m["role"] == "user"]
    if column := _picture_column(row, prompt_column, expected=True):
        return (
            f'has {shorten(repr(row[column]), 60)} in "{column}", which is not the name of an image file, as other '
            "rows have there. Give the file an ending such as .png, or leave the value empty."
        )
    if any(content.TAG in (text or "") for text in texts):
        return f'has {content.TAG} in its prompt, but no picture. Put one in "image" or "images", or remove the tag.'
    return None


def _picture_column(row: dict[str, Any], prompt_column: str, *, expected: bool) -> str | None:
    """Return the column that holds the pictures. Unless some are `expected`, its value must look like one."""
    for name in content.PICTURE_COLUMNS:
        if name != prompt_column and name in row:
            value = row[name]
            items = value if isinstance(value, list | tuple) else [value]
            if any(map(_holds_something, items)) and (expected or messages.is_media(value)):
                return name
    return None


def _holds_something(item: object) -> bool:
    """Return False for what tables put where a row has no picture: None, an empty cell, NaN or an empty struct."""
    source = source_of(item)
    return not (source is None or isinstance(source, float) or (isinstance(source, str) and not source))


def _parts_of(prompt: object) -> Iterator[object]:
    for message in prompt if isinstance(prompt, list) else []:
        if isinstance(message.get("content"), list):
            yield from message["content"]


def _read(read: Read, value: object, where: str) -> Picture:
    try:
        return read(value)
    except PictureError as error:
        raise RowError(f"{where}, the picture {error}") from None


def _filled(prompt: list[Message], pictures: list[Picture], read: Read) -> list[Message]:
    """Return the messages with the column's pictures in their places.

    Those are the empty image parts, or else the tags, or else the start of the first user message.
    """
    by_message = [_pieces(message, number, read) for number, message in enumerate(prompt, 1)]
    all_pieces = [piece for pieces in by_message for piece in pieces]
    users = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    if None in all_pieces:
        _require_equal(all_pieces.count(None), "empty image parts", pictures)
    elif all(picture in all_pieces for picture in pictures):  # the messages hold them already
        pictures = []
    else:
        _mark_places(by_message, users or [0], pictures)

    waiting = iter(pictures)
    filled = []
    for message, pieces in zip(prompt, by_message, strict=True):
        made = content.of(next(waiting) if piece is None else piece for piece in pieces)
        filled.append(message if message.get("content") is None and not made else message | {"content": made})
    return filled


def _mark_places(by_message: list[_Pieces], users: list[int], pictures: list[Picture]) -> None:
    """Turn the tags into places for the pictures. A tag in another role's message counts only if the user's are few."""

    def tags_in(indices: list[int]) -> int:
        pieces = (piece for index in indices for piece in by_message[index])
        return sum(piece.count(content.TAG) for piece in pieces if isinstance(piece, str))

    everywhere = list(range(len(by_message)))
    tagged = everywhere if tags_in(everywhere) == len(pictures) and tags_in(users) else users
    if not tags_in(tagged):
        by_message[users[0]][:0] = [None] * len(pictures)
        return
    _require_equal(tags_in(tagged), f"{content.TAG} tags", pictures)
    for index in tagged:
        by_message[index] = [part for piece in by_message[index] for part in _split_at_tags(piece)]


def _split_at_tags(piece: content.Piece | None) -> _Pieces:
    if not isinstance(piece, str):
        return [piece]
    first, *rest = piece.split(content.TAG)
    pieces: _Pieces = [first]
    for text in rest:
        pieces += [None, text]
    return pieces


def _pieces(message: Message, number: int, read: Read) -> _Pieces:
    given = message.get("content")
    pieces: _Pieces = []
    for part in given if isinstance(given, list) else [given]:
        if not is_picture_part(part):
            pieces.append(messages.text_of(part) or "")
        elif source_of(part) is None:
            pieces.append(None)
        else:
            pieces.append(_read(read, part, f"in message {number}"))
    return pieces


def _require_equal(places: int, kind: str, pictures: list[Picture]) -> None:
    if places != len(pictures):
        raise RowError(
            f'the number of {kind} in the prompt is {places}, and that of pictures in "image" or "images" is '
            f"{len(pictures)}. Give one picture for each."
        )
