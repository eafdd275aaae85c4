"""The turns of thinking models, under their real chat templates: thoughts, native tool calls and exact tokens."""

import json

import pytest

from headway.agents.chat import Chat
from headway.agents.messages import assistant, calls_of
from headway.agents.parsing import parse
from headway.types import thought_apart
from kit import models, thinkers
from kit.thinkers import ANSWER, ARGUMENTS, FAMILIES, THOUGHT, Speaker

QUESTION = [{"role": "user", "content": "Find it."}]
CALL = ("search", ARGUMENTS)
REWRITE_THOUGHTS = ["deepseek_r1_distill", "deepseekv3", "deepseekv3_v5"]  # their templates drop every earlier one


def tools(properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return [
        {"type": "function", "function": {"name": "search", "description": "Look it up.", "parameters": parameters}}
    ]


TOOLS = tools({"query": {"type": "string", "description": "What."}, "limit": {"type": "integer", "description": "N."}})


def calling(name, thought=THOUGHT):
    family = FAMILIES[name]
    return family.thinking.format(thought) + family.calling + family.ends[1]


def answered(message):
    result = {"role": "tool", "name": "search", "tool_call_id": message["tool_calls"][0]["id"], "content": "the result"}
    return [*QUESTION, message, result]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_thought_and_a_native_call_are_read(name):
    model = Speaker(name)
    turn = model.say(calling(name), QUESTION, TOOLS)
    assert model.chat.prompted == (name == "deepseek_r1_distill")
    assert "Look it up." in turn.context_text
    assert calls_of(turn.message) == [CALL]
    assert (turn.message["reasoning_content"], turn.message["answer_content"]) == (THOUGHT, "")
    assert turn.message["content"] == (
        "" if FAMILIES[name].hides_thought else FAMILIES[name].thinking.format(THOUGHT).strip()
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_cut_off_anywhere_runs_whole_or_not_at_all(name):
    ids = thinkers.chat(name).renderer.encode(calling(name))[:-1]
    ran = []
    for length in range(1, len(ids) + 1):
        turn = Speaker(name).say(ids[:length], QUESTION, TOOLS, finish="length")
        text = thinkers.chat(name).renderer.decode(ids[:length])
        assert calls_of(turn.message) in ([], [CALL]), text
        assert turn.message.get("reasoning_content", "") == text[calling(name).index(THOUGHT) :][: len(THOUGHT)].strip()
        if "007" in text and not calls_of(turn.message):
            assert turn.error, text
        ran.append(bool(calls_of(turn.message)))
    assert ran[-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_inside_a_thought_is_not_run(name):
    family = FAMILIES[name]
    inner = 'to=functions.search {"query": "x"}' if name == "gptoss" else family.calling
    text = family.thinking.format(f"I could {inner} later.") + family.answering.format("{}")
    ids = thinkers.chat(name).renderer.encode(text)
    for length in range(1, len(ids) + 1):
        turn = Speaker(name).say(ids[:length], QUESTION, TOOLS, finish="length")
        assert (calls_of(turn.message), turn.error) == ([], None)
    assert turn.message["answer_content"] == "{}"


@pytest.mark.parametrize("sent_back", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_reads_its_own_tokens_whether_or_not_the_thought_is_sent_back(name, sent_back):
    model = Speaker(name)
    first = model.say(calling(name), QUESTION, TOOLS)
    message = thought_apart(first.message)
    if not sent_back:
        del message["reasoning_content"]
    second = model.say(ANSWER + FAMILIES[name].ends[0], answered(message), TOOLS)
    context = model.chat.renderer.decode(second.context)
    assert "the result" in context
    assert second.messages[1] == first.message
    if name in REWRITE_THOUGHTS:
        assert (second.parent, "007" in context) == (None, True)
    else:
        assert second.context[: len(first.ids)] == first.ids
        assert context.count(THOUGHT) == 1


def test_the_thought_that_is_sent_back_chooses_among_equal_answers_and_an_edited_one_is_a_rewrite():
    model = Speaker("qwen3")
    first, _ = (model.say(calling("qwen3", thought), QUESTION, TOOLS) for thought in ("One.", "Two."))
    message = thought_apart(first.message)
    assert model.say("Done.<|im_end|>", answered(message), TOOLS).parent is first
    edited = model.say("Done.<|im_end|>", answered(message | {"reasoning_content": "Three."}), TOOLS)
    assert (edited.parent, "<think>\nThree.\n</think>" in edited.context_text) == (None, True)


def test_a_thought_in_plain_text_survives_a_template_that_knows_no_thoughts():
    renderer = thinkers.renderer("qwen3", models.tokenizer())
    renderer.eos_ids = {0}
    model = Speaker("qwen3", Chat(renderer, renderer._config.episodes))
    first = model.say("<think>Hm.</think> Hello.<|end|>", QUESTION, [])
    history = [*QUESTION, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "More."}]
    assert model.say("Bye.<|end|>", history, []).parent is first


@pytest.mark.parametrize(
    ("name", "preamble"),
    [
        ("gptoss", "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"),
        ("gemma4_v10", "Let me look."),
    ],
)
def test_words_between_a_thought_and_a_call_keep_their_place(name, preamble):
    model, family = Speaker(name), FAMILIES[name]
    first = model.say(family.thinking.format(THOUGHT) + preamble + family.calling + family.ends[1], QUESTION, TOOLS)
    assert (first.message["content"], calls_of(first.message)) == ("Let me look.", [CALL])
    second = model.say(ANSWER + family.ends[0], answered(first.message), TOOLS)
    assert second.parent is first
    assert "Let me look." not in model.chat.renderer.decode(second.context[len(first.ids) :])


def test_gemma_goes_on_in_a_thought_that_its_template_opens_after_a_result():
    model = Speaker("gemma4_v10")
    first = model.say(calling("gemma4_v10"), QUESTION, TOOLS)
    message = model.say(f"Got it.<channel|>{ANSWER}<turn|>", answered(first.message), TOOLS).message
    assert (message["reasoning_content"], message["content"]) == ("Got it.", ANSWER)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_is_shown_the_error_after_a_broken_call(name):
    model = Speaker(name)
    first = model.say(calling(name).partition("007")[0] + FAMILIES[name].ends[1], QUESTION, TOOLS)
    assert "could not be read" in first.error
    history = [*QUESTION, first.message, {"role": "tool", "name": "error", "content": "it went wrong"}]
    second = model.say(ANSWER + FAMILIES[name].ends[0], history, TOOLS)
    assert "it went wrong" in model.chat.renderer.decode(second.context)


def test_a_call_that_ends_at_its_stop_string_is_whole():
    turn = Speaker("glm4_7").say(calling("glm4_7"), QUESTION, TOOLS, stop=["</tool_call>"])
    assert calls_of(turn.message) == [CALL]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "deepseekv3_v4", "deepseekv3_v5", "deepseekv4_1_flash"])
def test_awkward_arguments_come_back_as_the_template_wrote_them(name, monkeypatch):
    monkeypatch.setitem(FAMILIES, "deepseekv3_v4", FAMILIES["deepseekv3"])
    arguments = {"query": 'a,b:{"c"}\n\\ None]', "deep": {"list": [1.5, "x", True, None, {"k": -2}], "none": {}}}
    calls = [("search", arguments), ("search", {})]
    text = thinkers.chat(name).render([*QUESTION, assistant("", calls, 1)], TOOLS, add_generation_prompt=False)
    assert parse(text.partition("Find it.")[2], TOOLS).calls == calls


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/Year"}, "2024"),
        ({"anyOf": [{"$ref": "#/$defs/Year"}, {"type": "null"}]}, "2024"),
        ({"allOf": [{"$ref": "#/$defs/Untyped"}]}, "2024"),
        ({"$ref": "#/$defs/Number"}, 2024),
        ({"$ref": "#/$defs/Loop"}, 2024),
        ({"$ref": "#/$defs/Missing"}, 2024),
    ],
)
def test_an_arguments_type_is_found_behind_a_reference(schema, value):
    known = {
        "Year": {"type": "string", "enum": ["2024", "2025"]},
        "Untyped": {"enum": ["2024"]},
        "Number": {"type": "integer", "enum": [2024]},
        "Loop": {"$ref": "#/$defs/Loop"},
    }
    text = "<tool_call><function=search><parameter=year>2024</parameter></function></tool_call>"
    (call,) = parse(text, tools({"year": schema}, **{"$defs": known})).calls
    assert json.dumps(call[1]) == json.dumps({"year": value})
