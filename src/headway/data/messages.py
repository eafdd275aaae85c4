"""Check that a prompt is text, or chat messages of text and pictures. Anything else would be lost in silence."""

from __future__ import annotations

import re
from typing import Any

from headway.data.pictures import is_picture_part
from headway.types import Message, Prompt
from headway.utils.text import shorten

_TEXT_PARTS = ("text", "input_text", "output_text")
_UNREAD_KEYS = ("video", "videos", "audio", "audios")  # as TRL, verl and ms-swift name them
_MEDIA_WORD = re.compile("image|img|picture|photo|video|audio", re.I)
_MEDIA_NAME = re.compile(
    r"^data:(image|video|audio)/|^(/9j/|iVBORw0KGgo|UklGR|R0lGOD)|^(https?|file)://"  # the second is a file in base64
    r"|\.(png|jpe?g|jfif|gif|webp|avif|heic|bmp|tiff?|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg)\s*$",
    re.I,
)


def problem(prompt: object) -> str | None:
    """Return what is wrong with a prompt, as the end of a sentence, or None."""
    if not isinstance(prompt, str | list | None):
        return f"is {shorten(repr(prompt), 60)}"
    if not prompt:
        return "is empty"
    if isinstance(prompt, list):
        for number, message in enumerate(prompt, 1):
            if found := _message_problem(message, number):
                return found
    return None


def _message_problem(message: object, number: int) -> str | None:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return f"has no role in message {number}"
    if not re.fullmatch("[a-z_]+", message["role"]):  # many templates would drop the message without a word
        return f'has the role {shorten(repr(message["role"]), 40)} in message {number}, rather than one like "user"'
    content = message.get("content")
    if not (isinstance(content, str | list) or message.get("tool_calls")):
        return f"has no text content in message {number}"
    if key := _media_key(message, ("image", "images", *_UNREAD_KEYS)):
        return f'has "{key}" in message {number}, and headway reads only its content'
    parts = content if isinstance(content, list) else []
    for part in parts:
        if text_of(part) is None and not is_picture_part(part):
            kind = part.get("type") if isinstance(part, dict) else None
            what = f'a part of type "{kind}"' if kind and kind not in _TEXT_PARTS else "a part with no text"
            return f"has {what} in message {number}, and headway reads only text and pictures"
    return None


def video_or_sound_column(row: dict[str, Any]) -> str | None:
    return _media_key(row, _UNREAD_KEYS)


def _media_key(row: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in row and is_media(row[key])), None)


def unread_media_columns(row: dict[str, Any]) -> list[str]:
    """Return the other columns that seem to hold a picture, a video or a sound, such as `image_path`."""
    return [name for name, value in row.items() if _MEDIA_WORD.search(str(name)) and is_media(value)]


def as_text(prompt: Prompt) -> Prompt:
    """Return a sound prompt with the parts of each message that has no picture joined, as most templates expect."""
    if isinstance(prompt, str):
        return prompt
    return [_with_parts_joined(message) for message in prompt]


def _with_parts_joined(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, list) or any(map(is_picture_part, content)):
        return message
    return message | {"content": "".join(text_of(part) or "" for part in content)}


def text_of(part: object) -> str | None:
    if isinstance(part, dict) and (part.get("type") or "text") in _TEXT_PARTS:
        part = part.get("text")
    return part if isinstance(part, str) else None


def is_media(value: object) -> bool:
    """Return whether a value looks like media. A word or a number does not: "image" may as well name a container."""
    if isinstance(value, list | tuple):
        return any(map(is_media, value))
    if isinstance(value, dict):
        return any(map(is_media, value.values()))
    if isinstance(value, str):
        return bool(_MEDIA_NAME.search(value))
    return not isinstance(value, int | float | None)
