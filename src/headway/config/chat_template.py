"""Read the `chat_template` setting, which is Jinja text or the path of a file."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from headway.utils.text import shorten, summarize

_LARGEST_FILE = 1 << 20


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def read(value: object) -> object:
    """Return the template's text. Raises ValueError.

    A file is read here, once. So the run folder holds the text, a resume compares the text, and the file may go away.
    """
    if not isinstance(value, str | os.PathLike) or is_jinja(str(value)):
        return value
    path = Path(value)
    if not os.path.isfile(path):
        raise ValueError(
            f'"{shorten(str(value), 200)}" is not a file, and has no {{{{ or {{% either. '
            "Give a Jinja template, or the path of a file that holds one"
        )
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MB")
        text: Any = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".json":  # a tokenizer_config.json or a chat_template.json
            found = json.loads(text)
            text = found.get("chat_template") if isinstance(found, dict) else ""
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read ({summarize(error)}). Give a Jinja template in UTF-8") from None
    if not (isinstance(text, str) and is_jinja(text)):
        raise ValueError(f"{path} holds no Jinja template. Give a file such as a model's chat_template.jinja")
    return text
