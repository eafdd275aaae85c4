"""Find out how a chat template treats tool calls and thoughts, by rendering trial messages with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from headway.agents.messages import assistant, with_json_text
from headway.agents.parsing import Call, Schema, parse
from headway.data.renderer import Renderer, TemplateError
from headway.types import Message

_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A trial.",
        "parameters": {"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}},
    },
}
_CALL: Call = ("trial_tool", {"n": 7})
_QUESTION: Message = {"role": "user", "content": "Try it."}
_CALLING = assistant("", [_CALL], 0)
_RESULT: Message = {
    "role": "tool",
    "name": "trial_tool",
    "tool_call_id": _CALLING["tool_calls"][0]["id"],
    "content": "A trial result.",
}
_THOUGHT = "A trial thought."
_TEXT = "A trial text."
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"  # noqa: RUF001


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    """What a chat template needs of the messages that it is given."""

    writes_calls: bool  # in a format that can be parsed back
    arguments_as_text: bool  # whether it wants a call's arguments as JSON text
    example_call: str  # if it does not list the tools itself: a call as it writes one, for the system prompt
    thought_key: str | None  # the field of a message from which it takes the thought
    shows_text_before_call: bool  # GPT-OSS's refuses it beside a thought, and Gemma 4's ends the turn with it
    shows_result_without_call: bool  # GPT-OSS's refuses it, and Gemma 4's leaves it out


def traits_of(renderer: Renderer, ends: Sequence[str]) -> TemplateTraits:
    """Try the renderer's template. `ends` are the texts of the tokens that end a turn."""

    def render(*messages: Message, add_generation_prompt: bool = False) -> str:
        """Return the question and these messages as text, or nothing if the template refuses them."""
        try:
            return renderer.apply_template(
                [_QUESTION, *messages], tools=[_TOOL], add_generation_prompt=add_generation_prompt
            )
        except TemplateError:
            return ""

    prompt = render(add_generation_prompt=True)
    whole = render(_CALLING)
    arguments_as_text = not whole
    if arguments_as_text:
        whole = render(with_json_text(_CALLING))
    written = whole.removeprefix(prompt) if whole.startswith(prompt) else whole.partition(_QUESTION["content"])[2]
    last_end = max((written.rfind(end) for end in ends), default=-1)
    if last_end > 0:
        written = written[:last_end]

    lists_tools = _CALL[0] in prompt
    example_call = ""
    if not lists_tools and _DEEPSEEK_CALLS in written:  # DeepSeek leaves the list to the system prompt
        example_call = written[written.index(_DEEPSEEK_CALLS) :].replace(_CALL[0], "tool_name")

    keys = [key for key in ("reasoning_content", "thinking") if _THOUGHT in render(_CALLING | {key: _THOUGHT}, _RESULT)]
    with_text = render(_CALLING | dict.fromkeys(keys, _THOUGHT) | {"content": _TEXT}, _RESULT)
    return TemplateTraits(
        writes_calls=bool(lists_tools or example_call) and parse(written, [_TOOL]).calls == [_CALL],
        arguments_as_text=arguments_as_text,
        example_call=example_call,
        thought_key=keys[0] if keys else None,
        shows_text_before_call=_TEXT in with_text.partition(_RESULT["content"])[0],
        shows_result_without_call=_RESULT["content"] in render(assistant(_TEXT, [], 0), _RESULT),
    )
