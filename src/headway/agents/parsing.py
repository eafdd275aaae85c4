"""Read tool calls out of a completion, in the formats of the common chat templates. Runs in the killable pool."""

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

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

END_OF_CALL = "</tool_call>"
_UNFINISHED = "it is unfinished"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True, slots=True)
class Parsed:
    """A completion, split into its text and its tool calls."""

    content: str
    calls: list[Call] = field(default_factory=list)
    error: str | None = None  # why something that set out to be a call is not one


def parse(text: str, tools: list[Schema], start: int = 0) -> Parsed:
    """Return a completion's text and tool calls, in the first format that finds any.

    `start` is where the model's thought ends. Calls before that, or in any <think> tags after it, are only text.
    """
    rest = text[start:].rpartition("</think>")[2]
    thought = text.removesuffix(rest)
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
            content = thought + pattern.sub("", rest)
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
    closed = block[0].endswith(END_OF_CALL)
    if xml := re.match(r"<function=([^>]+)>", body):
        name = xml[1]
        closed = closed or body.endswith("</function>")
        pairs = _arguments(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, "<parameter", closed=closed)
    elif glm := re.match(r"([\w.-]+)\s*(?=<arg_key>|$)", body):
        name = glm[1]
        pairs = _arguments(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", body, "<arg_", closed=closed)
    else:
        yield from _from_json(body)
        return
    yield name, {key: _typed(value, name, key, tools) for key, value in pairs}


def _arguments(pattern: str, body: str, opening: str, *, closed: bool) -> list[Any]:
    """Return the groups of each argument in a call. Raises ValueError unless the call and all of them are whole.

    JSON that is cut off does not parse, but a series of tags does, with its last arguments missing.
    """
    if not closed or opening in re.sub(pattern, "", body, flags=re.S):
        raise ValueError(_UNFINISHED)
    return re.findall(pattern, body, re.S)


def _typed(value: str, name: str, key: str, tools: list[Schema]) -> Any:
    """Convert an argument's text to its type. These formats quote nothing, so only the schema can tell 7 from "7"."""
    function: Schema = next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
    parameters = function.get("parameters") or {}
    wanted = parameters.get("properties", {}).get(key, {})
    for option in _options(wanted, parameters, set()):
        if "string" in option.get("type", "") or value in option.get("enum", [option.get("const")]):
            return value
    with contextlib.suppress(ValueError):
        return json.loads(_PYTHON_WORDS.get(value, value))
    return value


def _options(schema: object, root: Schema, followed: set[str]) -> Iterator[Schema]:
    """Yield a JSON schema, and each one that it combines or refers to within `root`."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("anyOf", "oneOf", "allOf"):
        for inner in schema.get(keyword, []):
            yield from _options(inner, root, followed)
    reference = schema.get("$ref", "")
    if reference.startswith("#/") and reference not in followed:
        followed.add(reference)
        target: object = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield from _options(target, root, followed)


def _gemma(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """Gemma 4: `call:name{...}`, which is JSON but for its bare keys and the token that quotes its strings."""
    call = re.fullmatch(r"call:([^{]+)(\{.*\})", block[1].strip(), re.S)
    if not call:
        raise ValueError("write call:name{argument:value}")
    pieces = call[2].split('<|"|>')
    if len(pieces) % 2 == 0:
        raise ValueError(_UNFINISHED)
    as_json = []
    for number, piece in enumerate(pieces):
        if number % 2:
            as_json.append(json.dumps(piece))
        else:
            keyed = re.sub(r'(?<=[{,])([^{}\[\],:"]+):', lambda key: f"{json.dumps(key[1].strip())}:", piece)
            as_json.append(re.sub(r"\b(True|False|None)(?=\s*[,\]}])", lambda word: _PYTHON_WORDS[word[0]], keyed))
    yield call[1].strip(), json.loads("".join(as_json))


def _deepseek(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """DeepSeek: a name and JSON (V3.1), or "function", a name and fenced JSON (V3, R1)."""
    calls = block[1].split("<｜tool▁call▁begin｜>")[1:]
    if not calls:
        raise ValueError(_UNFINISHED)
    for call in calls:
        name, _separator, arguments = call.partition("<｜tool▁call▁end｜>")[0].partition("<｜tool▁sep｜>")
        if name == "function" and not arguments.lstrip().startswith("{"):
            name, _fence, arguments = arguments.partition("```json")
        yield name.strip(), json.loads(arguments.strip().removesuffix("```"))


def _dsml(block: re.Match[str], _: list[Schema]) -> Iterator[Call]:
    """DeepSeek's XML (V3.2, V4), in which each argument says whether it is a string or JSON."""
    calls = re.split(r"<｜DSML｜ ?invoke", block[1])[1:]
    if not calls:
        raise ValueError(_UNFINISHED)
    argument = r'<｜DSML｜ ?parameter name="([^"]+)" string="(true|false)">(.*?)</｜DSML｜ ?parameter>'
    for call in calls:
        whole = re.match(r' name="([^"]+)">(.*)</｜DSML｜ ?invoke>', call, re.S)
        if not whole:
            raise ValueError(_UNFINISHED)
        found = _arguments(argument, whole[2], "<｜DSML｜", closed=True)
        yield whole[1], {key: value if is_string == "true" else json.loads(value) for key, is_string, value in found}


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
    (re.compile(r"<\|tool_call>(.*?)(?:<tool_call\|>|\Z)", re.S), _gemma),
    (re.compile(r"<｜tool▁calls▁begin｜>(.*?)(?:<｜tool▁calls▁end｜>|\Z)", re.S), _deepseek),
    (re.compile(r"<｜DSML｜ ?\w*calls>(.*?)(?:</｜DSML｜ ?\w*calls>|\Z)", re.S), _dsml),
    (re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.S), _tagged),
    (re.compile(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.S), _mistral),
    (
        re.compile(
            r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</function_calls>|\Z)", re.S
        ),
        _python,
    ),
    (re.compile(r"to=functions\.([\w.-]++)(?:(?!<\|end\|>).)*?<\|message\|>(.*?)(?:<\|call\|>|\Z)", re.S), _harmony),
    (re.compile(r'\A\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)".*"(?:parameters|arguments)".*)', re.S), _bare),
]
