"""The calls that episodes make to a user-code worker. Each one's `run` method is executed in that worker."""

from __future__ import annotations

import copy
import inspect
import json
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headway import content
from headway.agents import parsing
from headway.agents.parsing import Schema
from headway.content import Content
from headway.data import messages
from headway.data.pictures import PictureError, PictureReader, Urls, is_only_a_picture
from headway.errors import InputError
from headway.runtime import waiting
from headway.utils import pickling
from headway.utils.pickled_value import PickledValue, unwrap
from headway.utils.text import summarize
from headway.workers import connections
from headway.workers.calls import Functions, Value, WorkerCall
from headway.workers.failures import wants_a_terminal
from headway.workers.signatures import accepted_by
from headway.workers.values import value_of

AGENT = "agent"
_environments: dict[str, Any] = {}  # this process's instances, reused from one episode to the next


def tool_key(name: str) -> str:
    return f"tool {name}"


def environment_key(name: str) -> str:
    return f"environment {name}".strip()


def observed_error(message: str) -> str:
    """Return what the model is shown for a call that it got wrong."""
    return json.dumps({"error": message}, ensure_ascii=False)


def is_observed_error(result: Content) -> bool:
    return isinstance(result, str) and result.startswith('{"error"')


def observed(result: object, pictures: Urls | None) -> Content:
    """Return what the model is shown of a result. With no `pictures`, it reads only text. Raises PictureError."""
    items = result if isinstance(result, list | tuple) else [result]
    if pictures is None or not any(map(is_only_a_picture, items)):
        return str(result)
    reader = PictureReader(pictures)
    pieces: list[content.Piece] = []
    for item in items:
        if is_only_a_picture(item):
            try:
                pieces.append(reader.read(item))
            except PictureError as error:
                raise PictureError(f"In its result, the picture {error}") from None
        else:
            text = messages.text_of(item)
            pieces.append(str(item) if text is None else text)
    return content.of(pieces)


@dataclass(frozen=True)
class ParseToolCalls(WorkerCall):
    """Split a completion into its text and its tool calls."""

    text: str
    tools: list[Schema]
    start: int
    name = "the parser of tool calls"

    def run(self, functions: Functions) -> parsing.Parsed:
        return parsing.parse(self.text, self.tools, self.start)


@dataclass(frozen=True)
class DescribeTools(WorkerCall):
    """Return the schema of a function, or those of an environment's tools."""

    name: str

    def run(self, functions: Functions) -> list[Schema]:
        kind, _, name = self.name.partition(" ")
        if kind == "tool":
            return [_schema(name, functions[self.name].call)]
        environment = _environment(self.name, functions)
        if not callable(getattr(environment, "reset", None)):
            raise InputError(
                f"The {self.name} makes a {type(environment).__name__}, which has no reset method. Add one."
            )
        methods = inspect.getmembers_static(environment, inspect.isroutine)
        names = [name for name, _ in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
        return [_schema(name, getattr(environment, name)) for name in names]


@dataclass(frozen=True)
class CallTool(WorkerCall):
    """Call a tool, and return what the model sees. A tool that cannot reach its own server fails instead."""

    name: str
    arguments: dict[str, Any]
    environment: str | None  # whose method it is
    pictures: Urls | None = None  # given if the model can see any

    @property
    def given(self) -> object:
        return self.arguments

    def run(self, functions: Functions) -> Content:
        if self.environment:
            tool = getattr(_environments[self.environment], self.name)
        else:
            tool = functions[tool_key(self.name)].call
        try:
            return observed(waiting.settle(tool(**self.arguments)), self.pictures)
        except PictureError:  # the tool is at fault, and not the model
            raise
        except Exception as error:
            own_server = connections.is_unreachable(error) and not connections.contacts.was_given(self.arguments)
            if own_server or connections.is_connection_error(error) or wants_a_terminal(error):
                raise
            return observed_error(_whole_message(error))


@dataclass(frozen=True)
class ResetEnvironment(WorkerCall):
    """Reset an environment for a row, and return what to add to the prompt."""

    name: str
    row: Mapping[str, Any]
    pictures: Urls | None = None  # given if the model can see any

    @property
    def given(self) -> object:
        return self.row

    def run(self, functions: Functions) -> Content:
        reset = _environment(self.name, functions).reset
        arguments = accepted_by(reset, unwrapped(self.row))
        added = waiting.settle(reset(**arguments))
        return observed(added or "", self.pictures)


@dataclass(frozen=True)
class FinishEpisode(WorkerCall):
    """Return the environment's own reward, and if `snapshot` a copy of it for the reward functions."""

    name: str
    snapshot: bool

    def run(self, functions: Functions) -> tuple[Value, PickledValue | None]:
        environment = _environments[self.name]
        reward = waiting.settle(environment.get_reward()) if hasattr(environment, "get_reward") else None
        value = value_of(reward)
        snapshot = _snapshot(environment) if self.snapshot else None
        return value, snapshot


def _whole_message(error: Exception) -> str:
    """Return an exception's type and message with their line breaks, which a compiler's message needs."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _environment(name: str, functions: Functions) -> Any:
    if name not in _environments:
        _environments[name] = functions[name].call()
    return _environments[name]


def unwrapped(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: unwrap(value) for name, value in content.with_pil_images(dict(row)).items()}


def _snapshot(environment: Any) -> PickledValue:
    """Return a pickled copy of an environment, without what cannot be sent to another process, such as a connection."""
    duplicate = copy.copy(environment)
    for name, value in list(getattr(duplicate, "__dict__", {}).items()):
        try:
            pickling.dumps(value)
        except Exception:
            del vars(duplicate)[name]
    return PickledValue(pickling.dumps(duplicate), f"<{type(environment).__name__}>")


def _schema(name: str, function: Callable[..., Any]) -> Schema:
    """Return a tool's schema. Types come from the hints, and descriptions from a Google-style docstring."""
    import pydantic

    summary, arguments_section = _read_docstring(function)
    properties: dict[str, Any] = {}
    required = []
    definitions: dict[str, Any] = {}
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
        for key, parameter in parameters.items():
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            hint = typing.Any if parameter.annotation is parameter.empty else parameter.annotation
            properties[key] = pydantic.TypeAdapter(hint).json_schema()
            definitions |= properties[key].pop("$defs", {})
            # "name (type): description", and any lines that are indented further
            if entry := re.search(rf"^( +){key}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", arguments_section, re.M):
                properties[key]["description"] = " ".join(entry[2].split())
            if parameter.default is parameter.empty:
                required.append(key)
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        raise InputError(f"The tool {name} has type hints that JSON cannot express. {summarize(error)}") from None
    shape = {"type": "object", "properties": properties, "required": required}
    if definitions:
        shape["$defs"] = definitions
    return {"type": "function", "function": {"name": name, "description": summary, "parameters": shape}}


def _read_docstring(function: Callable[..., Any]) -> tuple[str, str]:
    """Return the summary and the "Args:" section of a Google-style docstring."""
    docstring = inspect.getdoc(function) or ""
    summary, *rest = re.split(r"^(Args|Arguments|Returns|Raises|Examples?):\s*$", docstring, flags=re.M)
    sections = zip(rest[::2], rest[1::2], strict=True)
    return summary.strip(), "".join(text for title, text in sections if title.startswith("Arg"))
