"""Which tokens of a row `sft` trains, under real chat templates."""

import json
from pathlib import Path

import pytest
import trl

from headway.agents.demonstrations import DemonstrationRenderer
from headway.agents.parsing import parse
from headway.data.rows import Rows
from headway.data.supervised_rows import Completions
from headway.errors import InputError
from headway.types import segment_spans
from kit import models, thinkers
from kit.thinkers import ANSWER, ARGUMENTS, FAMILIES, THOUGHT

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
PARAMETERS = {"query": {"type": "string", "description": "Words."}, "limit": {"type": "integer", "description": "N."}}
SEARCH = {
    "type": "function",
    "function": {"name": "search", "description": "Look.", "parameters": {"type": "object", "properties": PARAMETERS}},
}
CALL = {"id": "c00000000", "type": "function", "function": {"name": "search", "arguments": json.dumps(ARGUMENTS)}}
ASKING = {"role": "user", "content": "QUESTION"}
WITH_A_TOOL = [
    {"role": "system", "content": "SYSTEM"},
    ASKING,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "name": "search", "tool_call_id": "c00000000", "content": "RESULT"},
    {"role": "assistant", "content": ANSWER, "tool_calls": None},
    {"role": "user", "content": "AGAIN"},
    {"role": "assistant", "content": "Still so."},
]


def turns(row, family="qwen3", words=None, tools=(), **given):
    """Return each run of trained tokens as text, with all that the model has read before it."""
    renderer = thinkers.renderer(family, words, DemonstrationRenderer, algorithm="sft", **given)
    renderer._tools_for = lambda _: list(tools)
    if words:
        renderer.eos_ids = {words.eos_token_id}
    task = renderer.task(Rows([row], "prompt", completions=Completions("completion", required=True)), 0)
    completion, found = task.demonstration, []
    for span, after_prompt in segment_spans(completion.segments, len(completion.ids)):
        read, wrote = task.prompt_ids.tolist() if after_prompt else [], []
        for token, trained in [*zip(completion.ids[span].tolist(), completion.sampled[span], strict=True), (0, False)]:
            if wrote and not trained:
                found.append((renderer.decode(read), renderer.decode(wrote)))
                read, wrote = read + wrote, []
            (wrote if trained else read).append(token)
    return found


@pytest.mark.parametrize("thought", ["in its field", "in tags", "absent"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_thinking_model_learns_a_reply_that_its_own_format_reads_back(name, thought):
    family, renderer = FAMILIES[name], thinkers.chat(name).renderer
    if thought == "in tags" and family.hides_thought:
        pytest.skip("<think> is ordinary text to this family")
    message = {
        "in its field": {"content": ANSWER, "reasoning_content": THOUGHT},
        "in tags": {"content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"},
        "absent": {"content": ANSWER},
    }[thought]
    ((read, wrote),) = turns({"messages": [ASKING, {"role": "assistant", **message}]}, name)
    assert read == renderer.apply_template([ASKING], add_generation_prompt=True)
    said, end, rest = wrote.partition(family.ends[0])
    assert end
    assert not rest.strip()
    split = renderer.thought_format.split(said, read[-64:])
    assert (split.answer if split else said).strip() == ANSWER
    assert (split.thought if split else "") == ("" if thought == "absent" else THOUGHT)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_call_is_trained_as_the_parser_reads_it_and_ends_the_turn(name):
    (_, call), (read, answer), _ = turns({"messages": WITH_A_TOOL, "tools": json.dumps([SEARCH])}, name)
    said, end, _ = call.partition(FAMILIES[name].ends[1])
    assert end
    assert parse(said, [SEARCH]).calls == [("search", ARGUMENTS)]
    assert "RESULT" in read
    assert ANSWER in answer


@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_under_every_template_that_trl_ships_only_the_assistants_words_are_trained(path):
    words = models.tokenizer(path.read_text())
    words.add_special_tokens({"bos_token": "<s>"})
    takes_no_system = path.stem.removesuffix("_training") in ("gemma", "mistral_v3")
    found = turns({"messages": WITH_A_TOOL[takes_no_system:]}, words=words, tools=[SEARCH], chat_template_args={})
    assert len(found) == 3
    for (read, wrote), own, before in zip(
        found, ("007", ANSWER, "Still so."), ("QUESTION", "RESULT", "AGAIN"), strict=True
    ):
        assert own in wrote
        assert before in read
        assert not any(word in wrote for word in ("SYSTEM", "QUESTION", "RESULT", "AGAIN", "Look."))


def test_the_shapes_that_rows_come_in_give_the_same_tokens():
    answer = {"role": "assistant", "content": ANSWER}
    wanted = turns({"messages": [ASKING, answer]})
    shared = [{"from": "human", "value": "QUESTION"}, {"from": "gpt", "value": ANSWER}]
    for row in (
        {"prompt": [ASKING], "completion": [answer]},
        {"prompt": [ASKING], "completion": ANSWER},
        {"prompt": [ASKING, answer]},
        {"conversations": shared},
        {"instruction": "QUESTION", "input": "", "output": ANSWER},
        {
            "prompt": None,
            "completion": None,
            "messages": [ASKING, answer | {"content": [{"type": "text", "text": ANSWER}]}],
        },
        {"messages": [ASKING, answer, ASKING]},
        {"messages": [ASKING, answer, ASKING, answer | {"weight": 0}]},
    ):
        assert turns(row) == wanted


def test_an_alpaca_row_keeps_its_input():
    ((read, _),) = turns({"instruction": "Add.", "input": "9 + 9", "output": "18"})
    assert "Add.\n9 + 9" in read


@pytest.mark.parametrize("roles", [("function_call", "observation"), ("tool_call", "tool_response")])
def test_a_call_with_a_role_of_its_own_is_trained_as_a_call(roles):
    call = json.dumps({"name": "search", "arguments": ARGUMENTS})
    said = zip(("system", "human", *roles, "gpt"), ("SYSTEM", "QUESTION", call, "RESULT", ANSWER), strict=True)
    row = {"conversations": [{"from": role, "value": text} for role, text in said], "tools": [SEARCH["function"]]}
    assert turns(row) == turns({"messages": WITH_A_TOOL[:5], "tools": [SEARCH]})
    row["conversations"][2]["value"] = "search()"
    with pytest.raises(InputError, match="message that is no tool call"):
        turns(row)


def test_a_completion_continues_a_message_that_the_prompt_began():
    row = {"prompt": [ASKING, {"role": "assistant", "content": "It is"}], "completion": " 42."}
    assert turns(row, words=models.tokenizer()) == [
        ("<|start|>user\nQUESTION<|end|>\n<|start|>assistant\nIt is", " 42.<|end|>\n")
    ]


def test_a_token_that_would_span_the_joint_is_not_lost():
    assert turns({"prompt": "a", "completion": "b"}, words=models.tokenizer()) == [("a", "b<|end|>")]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"prompt": "a", "answer": "b"}, "Name the one to use with completion_column"),
        ({"text": "a b"}, "has no reply to learn"),
        ({"messages": [ASKING]}, "has no reply to learn"),
        ({"prompt": "a", "completion": ""}, "completion that is empty"),
        ({"prompt": "a", "completion": None}, "completion that is empty"),
        ({"prompt": [ASKING], "completion": [ASKING]}, "no message from the assistant"),
        ({"prompt": "a", "completion": [{"role": "assistant", "content": "b"}]}, "Set chat = true"),
        ({"prompt": [ASKING], "completion": "b", "tools": "hammer"}, '"tools" is not a list'),
        ({"messages": [ASKING, {"role": "assistant", "content": "b", "loss": False}]}, "Every reply"),
    ],
)
def test_a_row_with_nothing_to_learn_is_named(row, error):
    with pytest.raises(InputError, match=rf"data\[0\].*{error}"):
        turns(row)


def test_a_thought_under_a_template_that_turns_thinking_off_is_refused():
    row = {"messages": [ASKING, {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}]}
    with pytest.raises(InputError, match="turns thinking off"):
        turns(row, chat_template_args={"enable_thinking": False})
