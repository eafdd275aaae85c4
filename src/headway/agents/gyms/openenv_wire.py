"""Between the model's text and OpenEnv's JSON actions and observations."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from headway.types import Task

Json = dict[str, Any]


class Actions:
    """Makes a server's actions from the model's replies."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(fields)
        is_text = len(needed) == 1 and fields[needed[0]].get("type") == "string" and "enum" not in fields[needed[0]]
        self._text_field: str | None = needed[0] if is_text else None
        self._schema = {key: schema[key] for key in ("$defs", "required") if key in schema} | {"properties": fields}

    @property
    def instructions(self) -> str:
        """What the model must be told, which is nothing if an action is one text."""
        if self._text_field:
            return ""
        return (
            f"Reply with only a JSON object that follows this schema:\n{json.dumps(self._schema, ensure_ascii=False)}"
        )

    def of(self, reply: str) -> Json | None:
        """Return None if the reply holds no action."""
        if self._text_field:
            return {self._text_field: reply}
        with contextlib.suppress(ValueError, RecursionError):
            action: Json = json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
            return action
        return None


def reset_arguments(task: Task) -> Json:
    """Return the row's plain columns. Its number is the seed unless it has one, so that a group plays one game."""
    plain = {name: value for name, value in task.columns.items() if isinstance(value, str | int | float)}
    return {"seed": task.row} | plain


def text_of(observation: Mapping[str, Any]) -> str:
    """Return an observation's one text, or else all its fields as JSON."""
    fields = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
    values = list(fields.values())
    if all(isinstance(value, str) for value in values) and len(values) <= 1:
        return "".join(values)
    return json.dumps(fields, ensure_ascii=False)
