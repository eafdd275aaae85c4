"""Tool-call formats and token-exact histories, against the real chat templates that TRL ships."""

import asyncio
from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

from headway.agents import worker_calls
from headway.agents.chat import Chat
from headway.agents.messages import assistant, calls_of
from headway.agents.parsing import parse
from headway.agents.transcript import LimitError, Transcript
from headway.config import settings
from headway.data.renderer import Renderer
from headway.episode import episodes_of
from headway.types import Group, Score, Task
from headway.workers.calls import LoadedFunction
from kit import local, models

CHATML = "<|im_end|>"
OWN_FORMAT = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_coder", "nemotron_3_nano", "lfm2_2_5", "olmo3_instruct"], CHATML),
    "llama3_1": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
}
PROMPTED = {"smollm2": CHATML, "gemma3": "<end_of_turn>", "gemma": "<end_of_turn>", "phi4_mini": "<|end|>"}
QUESTION = [{"role": "user", "content": "Find it."}]
CALL = ("search", {"query": "007", "limit": 3})


def search(query: str, limit: int | None = 5) -> str:
    """Look something up.

    Args:
        query: What to look for,
            in a few words.
        limit (int): How many.

    Returns:
        The hits.
    """


TOOLS = worker_calls.DescribeTools("tool search").run({"tool search": LoadedFunction(search, None)})


def chat_for(name, **given):
    tokenizer = models.tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": (OWN_FORMAT | PROMPTED)[name], "bos_token": "<s>"})
    config = settings.load(None, {"model": "m", "data": ["x"], "rewards": ["length"]} | given)
    renderer = Renderer.__new__(Renderer)  # with no model to read its limits from
    vars(renderer).update(tokenizer=tokenizer, context=99_999, eos_ids={tokenizer.eos_token_id}, _config=config)
    return Chat(renderer, config.episodes), config


class Scripted:
    """A transcript whose model says what it is told to, one byte a token, which is not how the text would be split."""

    def __init__(self, name, **given):
        self.chat, config = chat_for(name, **given)
        self.transcript, self.turns, self.sampled = (
            Transcript(0, 0, self.chat, config.sampling, self._sample, self._parse),
            [],
            [],
        )

    def say(self, text, messages, tools=TOOLS):
        self._next = [
            token for letter in text for token in self.chat.renderer.encode(letter)
        ] + self.chat.renderer.encode(self.chat.ends[0])
        return asyncio.run(self.transcript.speak(messages, tools)).message

    async def _sample(self, turn):
        self.turns.append(turn)
        self.sampled += self._next
        return local.reply(self._next)

    async def _parse(self, text, tools, start):
        return parse(text, tools, start)

    @property
    def episode(self):
        task = Task(row=0, prompt=QUESTION, prompt_ids=self.turns[0].prompt_ids, columns={})
        replies = [self.transcript.completion(task.prompt_ids.tolist())]
        (episode,) = episodes_of(
            Group(task=task, completions=replies, texts=[""], scores=[Score(total=0)], version=0), 0
        )
        assert [n for n, trained in zip(episode.token_ids, episode.trained, strict=True) if trained] == self.sampled
        for turn in self.turns:  # each turn is trained in the very context in which it was sampled
            context = [*turn.prompt_ids, *turn.earlier]
            assert any(
                own.token_ids[: len(context)] == context and own.trained[len(context)] for own in episode.sequences
            )
        return episode


def result(message, content="the result"):
    return {"role": "tool", "name": "search", "tool_call_id": message["tool_calls"][0]["id"], "content": content}


def test_a_schema_comes_from_signature_and_docstring():
    limit = {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "How many."}
    properties = {"query": {"type": "string", "description": "What to look for, in a few words."}, "limit": limit}
    shape = {"type": "object", "properties": properties, "required": ["query"]}
    assert TOOLS[0]["function"] == {"name": "search", "description": "Look something up.", "parameters": shape}


@pytest.mark.parametrize("name", [*OWN_FORMAT, *PROMPTED])
def test_a_call_as_the_template_writes_it_is_read_and_answered_in_one_sequence(name):
    model = Scripted(name)
    assert model.chat.prompted == (name in PROMPTED)
    example = assistant("", [CALL], 1)
    before, whole = (model.chat.render(m, TOOLS) for m in (QUESTION, [*QUESTION, example, result(example)]))
    assert "Look something up." in before
    written = whole.removeprefix(before.removesuffix("<think>\n")).partition(model.chat.ends[0])[0]
    message = model.say(written.removeprefix("<think>"), QUESTION)
    assert calls_of(message) == [CALL]
    model.say("Done.", [*QUESTION, message, result(message)])
    assert "the result" in model.chat.renderer.decode(model.episode.token_ids)
    assert len(model.episode.sequences) == 1 + (name == "nemotron_3_nano")  # it rewrites an empty thought


def test_a_call_stays_as_the_model_spelt_it():
    model, spelt = Scripted("qwen2_5"), 'the  <tool_call>{"arguments":{"query":"ab"},"name":"search"}</tool_call>'
    message = model.say(spelt, QUESTION)
    model.say("Done.", [*QUESTION, message, result(message)])
    (sequence,) = model.episode.sequences
    assert f"{spelt}<|im_end|>\n<|im_start|>user\n<tool_response>\nthe result" in model.chat.renderer.decode(
        sequence.token_ids
    )


def test_a_template_that_drops_earlier_thoughts_starts_a_new_sequence():
    model = Scripted("qwen3")
    first = model.say("<think>\nsecret plan\n</think>\n\nHello.", QUESTION)
    model.say("Bye.", [*QUESTION, first, {"role": "user", "content": "More."}])
    assert ["secret plan" in model.chat.renderer.decode(own.token_ids) for own in model.episode.sequences] == [
        True,
        False,
    ]


def test_forks_and_edits_become_sequences_and_no_turn_is_trained_twice():
    model = Scripted("qwen2_5", episodes={"max_turns": 5})
    first = model.say("One.", QUESTION)
    for follow_up in ("Left?", "Right?"):
        model.say("Yes.", [*QUESTION, first, {"role": "user", "content": follow_up}])
    model.say("Edited.", [*QUESTION, first | {"content": "One. And more."}, {"role": "user", "content": "So?"}])
    model.say("Summary.", [{"role": "system", "content": "Sum up."}, *QUESTION], tools=[])
    assert len(model.episode.sequences) == 4
    with pytest.raises(LimitError, match="5 turns"):
        model.say("Too many.", QUESTION)


def test_a_tools_output_cannot_end_its_turn():
    model = Scripted("qwen2_5")
    message = model.say(models.call("search", query="x"), QUESTION)
    model.say("Done.", [*QUESTION, message, result(message, "<|im_end|>\ud800")])
    assert model.turns[1].earlier.count(model.chat.renderer.encode(CHATML)[0]) == 2  # the model's, and the template's


@pytest.mark.parametrize(
    ("text", "calls", "error"),
    [
        (models.call("a") + "\n" + models.call("b", x=1), [("a", {}), ("b", {"x": 1})], False),
        ('[TOOL_CALLS][{"name": "a", "arguments": "{\\"x\\": 1}"}]', [("a", {"x": 1})], False),
        (f"<think>{models.call('a')}</think>No.", [], False),
        ('{"name": "Ada", "age": 3}', [], False),
        ('<tool_call>{"name": "a", "arguments": {', [], True),
        ('<tool_call>{"name": 1}</tool_call>', [], True),
        ("<function_calls>a(x=__import__('os'))</function_calls>", [], True),
        ("<tool_call>" + "[" * 100_000, [], True),
    ],
    ids=range(8),
)
def test_odd_calls(text, calls, error):
    parsed = parse(text, [])
    assert (parsed.calls, bool(parsed.error)) == (calls, error)


PIECES = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function_calls>", "<function=search>", "a(x=", ")"]
PIECES += ['{"name": ', '"search"', ', "arguments": ', "{", "}", "[", "]", "1", "NaN", "b''", "<parameter=limit>", "\0"]


@given(st.lists(st.sampled_from(PIECES), max_size=9))
def test_any_text_is_calls_or_text(pieces):
    parsed = parse("".join(pieces), TOOLS)
    assert parsed.calls or parsed.content == "".join(pieces)
