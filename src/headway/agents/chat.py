"""Messages and tools as the model reads them: in its template's own format, or in one described in the prompt."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import re

from headway.agents.parsing import Call, Schema, parse
from headway.config.agents import Episodes
from headway.data.renderer import Renderer, TemplateError
from headway.errors import InputError
from headway.types import Message
from headway.utils.text import summarize

_PROMPTED = """You can call these tools:
{tools}
To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call> and stop. The result will follow."""
_TRIAL_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A trial.",
        "parameters": {"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}},
    },
}


def assistant(content: str, calls: list[Call], turn: int) -> Message:
    """Return an assistant message with these tool calls. Their ids are nine letters and digits, as Mistral demands."""
    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            {"id": f"c{turn:04}{number:04}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
    return message


def calls_of(message: Message) -> list[Call]:
    """Return the name and arguments of each tool call in a message."""
    functions = (call.get("function", call) for call in message.get("tool_calls") or [])
    return [(function["name"], function["arguments"]) for function in functions]


def with_objects(message: Message) -> Message:
    """Return a copy of the message with its tool calls' arguments parsed.

    The OpenAI API gives them as JSON text, and chat templates want an object.
    """
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or []:
        with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


class Chat:
    """Puts tools, their calls and their results into the messages that the renderer is given."""

    def __init__(self, renderer: Renderer, settings: Episodes) -> None:
        self.renderer = renderer
        if not renderer.tokenizer.chat_template:
            raise InputError(
                "Tools and agents need a chat template. "
                "Use an instruction-tuned model or its `tokenizer`, or set `chat_template`."
            )
        self.max_turns = settings.max_turns
        self.limit = min(settings.max_tokens or renderer.context, renderer.context)
        eos_texts = [renderer.decode([token]) for token in sorted(renderer.eos_ids)]
        self.ends = [text for text in eos_texts if text]
        special = [token.content for token in renderer.tokenizer.added_tokens_decoder.values() if token.special]
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # "(?!)" never matches
        self.prompted = settings.tool_format == "prompted" or not self._reads_own_format()

    def plain(self, text: str) -> str:
        """Return the text without special tokens."""
        return self._special.sub("", text)

    def render(self, messages: list[Message], tools: list[Schema], *, add_generation_prompt: bool = True) -> str:
        """Return the text that the model reads. Raises TemplateError."""
        messages = [self._escaped(message) if message["role"] == "tool" else message for message in messages]
        if not self.prompted:
            return self._apply(messages, tools, add_generation_prompt)
        try:
            messages = _as_text(messages, tools)
        except (LookupError, TypeError, AttributeError) as error:
            raise TemplateError(f"A message is not text, or its tool call is malformed. {summarize(error)}") from None
        try:
            return self._apply(messages, [], add_generation_prompt)
        except TemplateError:  # it may know no system role
            messages = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
            return self._apply(_joined(messages), [], add_generation_prompt)

    def _escaped(self, message: Message) -> Message:
        """Break up special tokens, so that a tool's output cannot end a turn or start one."""
        content = self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", str(message["content"]))
        return message | {"content": content}

    def _apply(self, messages: list[Message], tools: list[Schema], add_generation_prompt: bool) -> str:
        try:
            return self.renderer.apply_template(
                messages, tools=tools or None, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise TemplateError(f"The chat template refused the messages. {error}") from None

    def _reads_own_format(self) -> bool:
        """Return whether a tool call that the chat template writes can be parsed back."""
        call: Call = ("trial_tool", {"n": 7})
        messages = [{"role": "user", "content": "Try it."}, assistant("", [call], 0)]
        try:
            before = self._apply(messages[:1], [_TRIAL_TOOL], add_generation_prompt=True)
            after = self._apply(messages, [_TRIAL_TOOL], add_generation_prompt=False)
        except TemplateError:
            return False
        written = after.removeprefix(before) if after.startswith(before) else after.partition("Try it.")[2]
        last_end = max((written.rfind(end) for end in self.ends), default=-1)
        if last_end > 0:
            written = written[:last_end]
        return call[0] in before and parse(written, [_TRIAL_TOOL]).calls == [call]


def _as_text(messages: list[Message], tools: list[Schema]) -> list[Message]:
    """Rewrite tools, their calls and their results as plain text, for a template that has no format for them."""
    plain = []
    for message in messages:
        calls = [
            json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in calls_of(message)
        ]
        content = (message.get("content") or "") + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        if message["role"] == "tool":
            plain.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
        else:
            plain.append({"role": message["role"], "content": content})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        position = 1 if plain[0]["role"] == "system" else 0
        plain.insert(position, {"role": "system", "content": _PROMPTED.format(tools=listed)})
    return _joined(plain)


def _joined(messages: list[Message]) -> list[Message]:
    """Merge neighbouring messages of the same role, since many templates want the roles to alternate."""
    runs = itertools.groupby(messages, key=lambda message: message["role"])
    return [{"role": role, "content": "\n\n".join(message["content"] for message in run)} for role, run in runs]
