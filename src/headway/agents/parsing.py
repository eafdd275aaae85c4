"""Read tool calls out of a completion, in the formats of the common chat templates. Runs in the killable pool."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]  # a tool, as the OpenAI API and chat templates describe one
Call = tuple[str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Parsed:
    """A completion, split into its text and its tool calls."""

    content: str
    calls: list[Call] = field(default_factory=list)
    error: str | None = None  # why something that set out to be a call is not one


def parse(text: str, tools: list[Schema]) -> Parsed:
    """Return a completion's text and tool calls, in the first format that finds any. Calls in thinking are ignored."""
    thought, mark, rest = text.rpartition("</think>")
    if "<think>" in rest:
        return Parsed(text)
    for pattern, read in _FORMATS:
        blocks = list(pattern.finditer(rest))
        if not blocks:
            continue
        try:
            calls = [_checked(call) for block in blocks for call in read(block, tools)]
            json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # they must survive being sent on
        except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError) as error:
            return Parsed(text, error=f"The tool call could not be read: {str(error)[:200]}")
        if calls:
            content = thought + mark + pattern.sub("", rest)
            return Parsed(content.strip(), calls)
    return Parsed(text)


def _checked(call: Call) -> Call:
    name, arguments = call
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("it needs a name and an object of arguments")
    return name, arguments


def _from_json(text: str) -> Iterator[Call]:
    found = json.loads(text)
    for call in found if isinstance(found, list) else [found]:
        yield call["name"], call.get("arguments", call.get("parameters", {}))


def _tagged(block: re.Match[str], tools: list[Schema]) -> Iterator[Call]:
    """JSON (Hermes, Qwen2.5, Qwen3), XML (Qwen3-Coder, Nemotron), or keys and values (GLM)."""
    body = block[1].strip()
    if xml := re.match(r"<function=([^>]+)>", body):
        name = xml[1]
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, re.S)
    elif glm := re.match(r"([\w.-]+)\s*(?=<arg_key>|$)", body):
        name = glm[1]
        pairs = re.findall(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", body, re.S)
    else:
        yield from _from_json(body)
        return
    yield name, {key: _typed(value, name, key, tools) for key, value in pairs}


def _typed(value: str, name: str, key: str, tools: list[Schema]) -> Any:
    """Convert an argument's text to its type. These formats quote nothing, so only the schema can tell 7 from "7"."""
    function: Schema = next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
    parameters = function.get("parameters") or {}
    wanted = parameters.get("properties", {}).get(key, {})
    may_be_string = any("string" in option.get("type", "") for option in wanted.get("anyOf", [wanted]))
    if not may_be_string:
        with contextlib.suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value


def _mistral(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """Mistral: a name and then [ARGS], or JSON."""
    name, mark, arguments = block[1].partition("[ARGS]")
    if mark:
        yield name.partition("[CALL_ID]")[0].strip(), json.loads(arguments)
    else:
        yield from _from_json(block[1])


def _python(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """Python's call syntax (LFM2, OLMo 3), read as a tree and never run."""
    for statement in ast.parse(block[1].strip()).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError("write name(argument=value)")
            yield ast.unparse(call.func), {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}


def _harmony(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """Harmony (gpt-oss): a message addressed to the function."""
    yield block[1], json.loads(block[2])


def _bare(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """Llama 3: the whole completion is the call."""
    yield from _from_json(block[1])


_FORMATS: list[tuple[re.Pattern[str], Callable[[re.Match[str], list[Schema]], Iterator[Call]]]] = [
    (re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.S), _tagged),
    (re.compile(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.S), _mistral),
    (
        re.compile(
            r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</function_calls>|\Z)", re.S
        ),
        _python,
    ),
    (re.compile(r"to=functions\.([\w.-]+).*?<\|message\|>(.*?)(?:<\|call\|>|\Z)", re.S), _harmony),
    (re.compile(r'\A\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)".*"(?:parameters|arguments)".*)', re.S), _bare),
]
