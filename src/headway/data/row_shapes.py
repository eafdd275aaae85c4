"""The peers' row shapes, as rows with a prompt."""

from __future__ import annotations

from typing import Any

_QUERIES = ("query", "prompt", "input", "instruction", "question", "problem")
_DIALOGUES = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def prompt_columns(dialect: str, column: str) -> list[str]:
    return [*_DIALOGUES, *_QUERIES] if dialect == "swift" else [column]


def reshape(row: dict[str, Any], dialect: str, column: str) -> dict[str, Any]:
    """A row that does not have the dialect's shape is left for the checks to explain."""
    try:
        if dialect == "swift":
            return row | {column: _swift(row)}
        if dialect == "tinyzero":  # its one message is a whole prompt already, template and all
            return row | {column: row[column][0]["content"]}
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        pass
    return row


def _swift(row: dict[str, Any]) -> list[dict[str, Any]]:
    if dialogue := next((row[name] for name in _DIALOGUES if row.get(name)), None):
        messages = [
            m if "role" in m else {"role": _ROLES.get(m["from"], m["from"]), "content": m["value"]} for m in dialogue
        ]
        messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    else:
        both = row.get("instruction") and row.get("input")  # Alpaca's
        query = (
            f"{row['instruction']}\n{row['input']}" if both else next(row[name] for name in _QUERIES if row.get(name))
        )
        said = [text for asked, answered in row.get("history") or [] for text in (asked, answered)]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate([*said, query])]
    system = (
        [{"role": "system", "content": row["system"]}] if row.get("system") and messages[0]["role"] != "system" else []
    )
    return system + messages
