"""Find the completion in a row for supervised training: in a column of its own, or in a whole conversation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from headway.data import messages, row_shapes
from headway.data.pictures import is_picture_part
from headway.data.row_store import Row
from headway.errors import did_you_mean
from headway.utils.text import shorten


@dataclass(frozen=True, slots=True)
class Completions:
    """Where rows have their completion. Held-out rows need none, since rewards can score them."""

    column: str
    required: bool

    def split(self, row: Row, prompt_column: str) -> Row:
        """Return a conversation as a prompt, up to the first reply, and a completion. Other rows stay as they are."""
        if row.get(self.column) is not None and row.get(prompt_column):
            return row
        for name in (*row_shapes.DIALOGUES, prompt_column):
            dialogue = row_shapes.as_dialogue(row.get(name))
            roles = [message["role"] for message in dialogue]
            asked = roles.index("user") if "user" in roles else len(roles)
            if "assistant" not in roles[asked:]:
                continue
            first_reply = roles.index("assistant", asked)
            prompt = row_shapes.with_system(dialogue[:first_reply], row)
            others = {key: value for key, value in row.items() if key != name}
            return others | {prompt_column: prompt, self.column: dialogue[first_reply:]}
        return row

    def problem(self, row: Row) -> str | None:
        """Return what is wrong with a split row's completion, as the end of a sentence about the row, or None."""
        completion = row.get(self.column)
        if completion is None and not self.required:
            return None
        if self.column not in row:
            return (
                f'has no reply to learn: no column "{self.column}", and no "messages" in which the assistant answers '
                f"the user. Its columns are: {shorten(', '.join(row), 300)}.{did_you_mean(self.column, row)} "
                "Name the one to use with completion_column."
            )
        if why := _why_unsound(completion):
            return f'has a completion that {why}. Give text, or a list of {{role, content}}, in "{self.column}".'
        return None


def _why_unsound(completion: Any) -> str | None:
    if type(completion) in (int, float):
        return None
    if why := messages.problem(completion):
        return why
    if isinstance(completion, str):
        return None
    if not any(message["role"] == "assistant" for message in completion):
        return "has no message from the assistant"
    parts = [part for message in completion if isinstance(message.get("content"), list) for part in message["content"]]
    return "has a picture, which only the prompt may have" if any(map(is_picture_part, parts)) else None
