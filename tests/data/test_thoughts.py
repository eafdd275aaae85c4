"""Thought and answer apart, under the real chat templates of thinking models."""

import pytest

from headway.data.rows import Rows
from headway.rewards import builtins
from headway.types import Parts
from kit import models, thinkers
from kit.local import reply
from kit.thinkers import ANSWER, FAMILIES, THOUGHT

QUESTION = [{"role": "user", "content": "Think in <think> tags."}]


def read(renderer, text, prompt=QUESTION):
    task = renderer.task(Rows([{"prompt": prompt}], "prompt"), 0)
    return renderer.read(task, reply(renderer.encode(text), finish="length"))


def written(name, answer=ANSWER):
    return FAMILIES[name].thinking.format(THOUGHT) + FAMILIES[name].answering.format(answer)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_split_and_its_text_stays_whole_unless_the_markers_are_special(name):
    renderer = thinkers.renderer(name)
    task = renderer.task(Rows([{"prompt": QUESTION}], "prompt"), 0)
    decoded = renderer.read(task, reply(renderer.encode(written(name) + FAMILIES[name].ends[0]), finish="eos"))
    assert decoded.parts == (THOUGHT, ANSWER)
    assert decoded.text == (ANSWER if FAMILIES[name].hides_thought else written(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_cut_off_anywhere_has_the_thought_and_the_answer_so_far(name):
    renderer, whole = thinkers.renderer(name), written(name)
    ids = renderer.encode(whole)
    for length in range(len(ids) + 1):
        text = renderer.decode(ids[:length])
        thought, answer = (text[whole.index(part) :][: len(part)].strip() for part in (THOUGHT, ANSWER))
        decoded = read(renderer, text)
        assert (decoded.parts or ("", decoded.text.strip())) == (thought, answer), text


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_reward_matches_whoever_opens_the_thought(name):
    replies = [written(name, "<answer>42</answer>"), written(name), written(name).partition("No.")[0]]
    decoded = [read(thinkers.renderer(name), text) for text in replies]
    readings = [builtins.Reading(*each.parts, each.tagged_text) for each in decoded]
    assert builtins.format([each.text for each in decoded], readings=readings) == [1, 0, 0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "glm4_7", "deepseekv4_1_flash"])
def test_with_thinking_off_a_reply_is_all_answer(name):
    decoded = read(thinkers.renderer(name, chat_template_args={"enable_thinking": False}), " 42\n")
    assert (decoded.text, decoded.parts) == (" 42\n", None)


@pytest.mark.parametrize(
    ("prompt", "text", "parts"),
    [
        ("Q", "<think>a</think> b <think>", Parts("a", "b <think>")),
        ("Q: <think>\n", "a</think>b", Parts("a", "b")),
        ("Q: <think>", "a", Parts("a", "")),
        ("Use <think> tags.", "a", None),
        ("Q", "Write <think> and </think>.", None),
        ([*QUESTION, {"role": "assistant", "content": "<think>" + "So, " * 20}], "a", Parts("a", "")),
        ([*QUESTION, {"role": "assistant", "content": "<think>So.</think>"}], "b", None),
    ],
)
def test_tags_that_are_plain_text_count_only_at_the_beginning(prompt, text, parts):
    decoded = read(thinkers.renderer("qwen3", models.tokenizer()), text, prompt)
    assert (decoded.text, decoded.parts) == (text, parts)


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("qwen3", "a</think>b", ("a", "b")),
        ("qwen3_5_think", "<think>a</think>b", ("a", "b")),
        ("gemma4", "<|channel>thought\na<channel|>b<|channel>thought\nc", ("a\n\nc", "b")),
        ("gptoss", "<|channel|>final<|message|>b", ("", "b")),
    ],
)
def test_odd_thoughts(name, text, parts):
    assert read(thinkers.renderer(name), text).parts == parts


def test_markers_come_from_a_response_template():
    words = models.tokenizer()
    words.add_tokens(["<|mull|>", "<|say|>"], special_tokens=True)
    words.response_template = {"fields": {"thinking": {"open": "<|mull|>", "close": "<|say|>"}}}
    assert read(thinkers.renderer("qwen3", words), "<|mull|>a<|say|>b") == ("b", ("a", "b"), "<think>a</think>b")
