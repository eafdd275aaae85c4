"""Convert rows in the formats of ms-swift and TinyZero (`data_dialect`) into rows with a prompt column."""

from __future__ import annotations

import re
from typing import Any

_QUERIES = ("query", "prompt", "input", "instruction", "question", "problem")
DIALOGUES = ("messages", "conversations", "conversation")
_INLINE_PICTURE = re.compile("<img>([^<>]+)</img>")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def prompt_columns(dialect: str, column: str) -> list[str]:
    """Return the columns in which a row of this dialect may hold its prompt."""
    return [*DIALOGUES, *_QUERIES] if dialect == "swift" else [column]


def reshape(row: dict[str, Any], dialect: str, column: str) -> dict[str, Any]:
    """Return the row with its prompt in `column`. One without the dialect's shape is left for the checks to explain."""
    try:
        if dialect == "swift":
            return _with_inline_pictures(row | {column: _swift(row)}, column)
        if dialect == "tinyzero":  # its one message is a whole prompt already, template and all
            return row | {column: row[column][0]["content"]}
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        pass
    return row


def _with_inline_pictures(row: dict[str, Any], column: str) -> dict[str, Any]:
    """Move the pictures that ms-swift lets a text name, as `<img>path</img>`, into `images`."""
    texts = [message["content"] for message in row[column] if isinstance(message.get("content"), str)]
    named = [path for text in texts for path in _INLINE_PICTURE.findall(text)]
    if not named or row.get("images"):
        return row
    messages = [
        m | {"content": _INLINE_PICTURE.sub("<image>", m["content"])} if isinstance(m.get("content"), str) else m
        for m in row[column]
    ]
    return row | {column: messages, "images": named}


def _swift(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the prompt of an ms-swift row as messages."""
    dialogue = next((row[name] for name in DIALOGUES if row.get(name)), None)
    messages = as_dialogue(dialogue) if dialogue else _from_query(row)
    if messages[-1]["role"] == "assistant":  # the model is to write that
        messages.pop()
    return with_system(messages, row)


def with_system(messages: list[dict[str, Any]], row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the messages after the row's "system" column, unless they have a system message."""
    if row.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": row["system"]}, *messages]
    return messages


def as_dialogue(given: Any) -> list[dict[str, Any]]:
    """Read messages, or ShareGPT's "from" and "value". Anything else gives none."""
    messages = []
    try:
        for message in given:
            if isinstance(message, dict) and "role" in message:
                messages.append(message)
            else:
                speaker = message["from"]
                messages.append({"role": _ROLES.get(speaker, speaker), "content": message["value"]})
    except (LookupError, TypeError):
        return []
    return messages


def alpaca_prompt(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the prompt of a row with "instruction" and "input" as messages, or none if it is malformed."""
    try:
        return with_system(_from_query({name: row.get(name) for name in ("instruction", "input", "history")}), row)
    except (TypeError, ValueError, StopIteration):
        return []


def _from_query(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Read a query, after the pairs of question and answer in the row's "history"."""
    if row.get("instruction") and row.get("input"):  # Alpaca's
        query = f"{row['instruction']}\n{row['input']}"
    else:
        query = next(row[name] for name in _QUERIES if row.get(name))
    messages = []
    for question, answer in row.get("history") or []:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    messages.append({"role": "user", "content": query})
    return messages
