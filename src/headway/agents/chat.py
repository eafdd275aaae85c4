"""Messages and tools as the model reads them: in its template's own format, or in one described in the prompt."""

from __future__ import annotations

import itertools
import json

from headway import content
from headway.agents.messages import calls_of, with_json_text
from headway.agents.parsing import Schema
from headway.agents.template_traits import traits_of
from headway.config.agents import Episodes
from headway.content import Content
from headway.data.renderer import Renderer, TemplateError
from headway.errors import InputError
from headway.types import Message, thought_apart
from headway.utils.text import summarize

_TOOLS = "You can call these tools:\n{tools}\nTo call one, write {how}The result will follow."
_HERMES = '<tool_call>{"name": ..., "arguments": {...}}</tool_call> and stop. '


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
        self.ends = renderer.end_texts()
        self._traits = traits_of(renderer, self.ends)
        self.prompted = settings.tool_format == "prompted" or not self._traits.writes_calls

    def render(self, messages: list[Message], tools: list[Schema], *, add_generation_prompt: bool = True) -> str:
        """Return the text that the model reads. Raises TemplateError."""
        messages = [self._escaped(message) if message["role"] == "tool" else message for message in messages]
        try:
            messages = _as_text(messages, tools) if self.prompted else self._in_own_format(messages, tools)
        except (LookupError, TypeError, AttributeError) as error:
            raise TemplateError(f"A message is not text, or its tool call is malformed. {summarize(error)}") from None
        if not self.prompted:
            try:
                return self._apply(messages, tools, add_generation_prompt)
            except TemplateError:  # it may take only one system message, at the start
                return self._apply(_with_one_system_message(messages), tools, add_generation_prompt)
        try:
            return self._apply(messages, [], add_generation_prompt)
        except TemplateError:  # it may know no system role
            messages = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
            return self._apply(_joined(messages), [], add_generation_prompt)

    def _in_own_format(self, messages: list[Message], tools: list[Schema]) -> list[Message]:
        """Return the messages in the shape that this template needs in order to show all that is in them."""
        traits = self._traits
        shaped = []
        after_call = False
        for message in messages:
            if message["role"] == "assistant":
                after_call = bool(message.get("tool_calls"))
                shaped.append(self._shaped_reply(message))
            elif message["role"] == "tool" and not (after_call or traits.shows_result_without_call):
                shaped.append({"role": "user", "content": message["content"]})  # the error after a broken call
            else:
                shaped.append(message)
        if tools and traits.example_call:
            return _with_tools(
                shaped, tools, f"its name and arguments as in this example, and stop: {traits.example_call}\n"
            )
        return shaped

    def _shaped_reply(self, message: Message) -> Message:
        """Return one of the model's messages, with its thought and its calls as the template reads them."""
        traits = self._traits
        if traits.arguments_as_text:
            return with_json_text(thought_apart(message))
        if not traits.thought_key:
            return message
        message = thought_apart(message)
        thought = message.get("reasoning_content") or message.get(traits.thought_key)
        if message.get("tool_calls") and message.get("content") and not traits.shows_text_before_call:
            thought = "\n\n".join(filter(None, [thought, message["content"]]))
            message = message | {"content": ""}
        return message | {traits.thought_key: thought} if thought else message

    def escaped(self, output: Content) -> Content:
        """Break up special tokens, so that the output of a tool or a game cannot end a turn or start one."""

        def escape(text: str) -> str:
            return self.renderer.special_token.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

        return content.with_text(output, escape)

    def _escaped(self, message: Message) -> Message:
        return message | {"content": self.escaped(message["content"])}

    def _apply(self, messages: list[Message], tools: list[Schema], add_generation_prompt: bool) -> str:
        try:
            return self.renderer.apply_template(
                messages, tools=tools or None, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise TemplateError(f"The chat template refused the messages. {error}") from None


def _as_text(messages: list[Message], tools: list[Schema]) -> list[Message]:
    """Rewrite tools, their calls and their results as plain text, for a template that has no format for them."""
    plain = []
    for message in messages:
        calls = [
            json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in calls_of(message)
        ]
        said = content.joined(message.get("content"), *(f"<tool_call>{call}</tool_call>" for call in calls))
        if message["role"] == "tool":
            plain.append({"role": "user", "content": content.joined("<tool_response>", said, "</tool_response>")})
        else:
            plain.append({"role": message["role"], "content": said})
    if tools:
        plain = _with_tools(plain, tools, _HERMES)
    return _joined(plain)


def _with_tools(messages: list[Message], tools: list[Schema], how: str) -> list[Message]:
    """Add a system message that lists the tools, and says `how` to call one."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    described = {"role": "system", "content": _TOOLS.format(tools=listed, how=how)}
    position = 1 if messages[0]["role"] == "system" else 0
    return [*messages[:position], described, *messages[position:]]


def _joined(messages: list[Message]) -> list[Message]:
    """Merge neighbouring messages of the same role, since many templates want the roles to alternate."""
    runs = itertools.groupby(messages, key=lambda message: message["role"])
    merged = []
    for role, run in runs:
        first, *rest = (message["content"] for message in run)
        merged.append({"role": role, "content": content.joined(first, *(content.joined("\n\n", x) for x in rest))})
    return merged


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Merge the system messages at the start, and make any later one the user's."""
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(opening) :]]
    return [*_joined(opening), *later]
