"""The ways in which people write rewards: each either runs, or is refused with the cause and the fix."""

import re

import numpy as np
import pytest

import headway
from headway.types import Task
from kit import models
from kit.runs import sample_of
from kit.scoring import Scoring, reply_of

VERL_ROW = {"data_source": "sums", "reward_model": {"ground_truth": "abc"}, "extra_info": {"index": 4}}


def in_a_script(source):
    """Return the `reward` that this source defines when it runs as the main program."""
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["reward"]


CACHED = """
from functools import lru_cache
@lru_cache(maxsize=8)
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
def reward(completions): return [fibonacci(10 * len(text)) for text in completions]
"""
POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
SCALE = 0
@dataclass
class Size: letters: int
def prepare():
    global SCALE
    SCALE = 3
def measure(text): return Size(SCALE * len(text))
def reward(completions):
    with ProcessPoolExecutor(1, multiprocessing.get_context("{}"), prepare) as pool:
        return [size.letters * isinstance(size, Size) for size in pool.map(measure, completions)]
"""


def test_a_reward_in_a_script_may_use_a_cached_helper_and_a_process_pool(tmp_path):
    sources = {"cached": CACHED, "fork": POOLED.format("fork"), "spawn": POOLED.format("spawn")}
    rewards = [{"use": in_a_script(source), "name": name} for name, source in sources.items()]
    with Scoring(tmp_path, rewards=rewards) as scoring:
        (group,) = scoring.score(["abc"])
    assert group.scores[0].parts == {"cached": 832040, "fork": 9, "spawn": 9}


def test_a_file_with_relative_imports_is_loaded_as_part_of_its_package(tmp_path, write):
    write("lib/tasks/__init__.py", "BASE = 10")
    write("lib/tasks/text.py", "size = len")
    write("lib/tasks/sums/__init__.py")
    write("lib/tasks/sums/r.py", "from .. import BASE, text\ndef deep(completions): return [BASE + text.size('ab')]")
    write("json/two.py", "TWO = 2")  # no __init__.py, and the name of a module that is imported already
    write("json/r.py", "def bare(completions):\n    from .two import TWO\n    return [TWO]")
    write("heavy/__init__.py", "import not_installed")
    write("heavy/r.py", "def alone(completions): return [3]")
    with Scoring(tmp_path, rewards=["lib/tasks/sums/r.py:deep", "json/r.py:bare", "heavy/r.py:alone"]) as scoring:
        assert scoring.score(["a"])[0].scores[0].parts == {"deep": 12, "bare": 2, "alone": 3}


def test_a_factory_or_a_class_is_given_its_args(tmp_path, write):
    write(
        "r.py",
        """
        def longer_than(limit, prize=1):
            def reward(completions, **others):
                assert "limit" not in others
                return [prize * (len(text) > limit) for text in completions]
            return reward

        class Times:
            def __init__(self, factor): self.factor = factor
            def __call__(self, completions): return [self.factor * len(text) for text in completions]
        """,
    )
    rewards = [{"use": "r.py:longer_than", "args": {"limit": 2}}, {"use": "r.py:Times", "args": {"factor": 10}}]
    with Scoring(tmp_path, rewards=rewards) as scoring:
        assert scoring.totals(["a", "abc"]) == [10, 31]


def test_verls_three_signatures_and_numpy_values(tmp_path, write):
    write(
        "r.py",
        """
        import numpy as np

        def table(solution_str, ground_truth):
            right = np.bool_(solution_str == ground_truth)
            return {"score": np.int64(right), "right": right, "near": np.float32(0.25), "guess": solution_str}

        def batch(data_sources, solution_strs, ground_truths, extra_infos, bonus):
            assert (data_sources, ground_truths) == (["sums"] * 2, ["abc"] * 2)
            return [{"score": len(text) + info["index"] + bonus} for text, info in zip(solution_strs, extra_infos)]

        def by_position(prediction, ground_truth, timeout_score=0):
            return len(ground_truth) - len(prediction)
        """,
    )
    rewards = [{"use": f"r.py:{name}", "dialect": "verl"} for name in ("table", "batch", "by_position")]
    rewards[1]["args"], rewards[2]["args"] = {"bonus": 100}, {"timeout_scor": 1}
    with Scoring(tmp_path, VERL_ROW, rewards=rewards) as scoring:
        wrong, right = scoring.score(["a", "abc"])[0].scores
    assert (scoring.logged["logged/right"], scoring.logged["logged/near"]) == (0.5, 0.25)
    assert wrong.parts == {"table": 0, "batch": 105, "by_position": 2}
    assert (right.parts, right.extras) == ({"table": 1, "batch": 107, "by_position": 0}, {"guess": "abc"})
    assert 'takes no "timeout_scor". Did you mean "timeout_score"?' in scoring.notes.text


def test_a_swift_plugin_gets_its_keywords_and_renamed_columns(tmp_path, write):
    write(
        "plugin.py",
        """
        from swift.rewards import ORM, orms

        class Gold(ORM):
            def __call__(self, completions, solution, **kwargs):
                ids, inputs = kwargs["request_id"], kwargs["trajectory_inputs"]
                assert len(set(ids)) == 2 and len(set(kwargs["prompt_id"])) == 1 and "answer" not in kwargs
                assert [inputs[key][-1]["messages"][-1]["content"] for key in ids] == completions
                return [text == gold for text, gold in zip(completions, solution)]

        orms["gold"] = Gold
        """,
    )
    reward = {"use": "plugin.py:gold", "dialect": "swift", "columns": {"answer": "solution"}}
    with Scoring(tmp_path, {"answer": "b"}, rewards=[reward]) as scoring:
        assert scoring.totals(["a", "b"]) == [0, 1]


REFUSED = {
    "def f(text, gold): ...": ({"dialect": "verl"}, 'argument "text", which verl does not pass'),
    "def f(solution_strs, ground_truths): ...": ({}, 'Set its dialect to "verl"'),
    "def f(completions, /): ...": ({}, "only by position"),
    "def f(*given): ...": ({}, "only by position"),
    "def f(limit): return 3": ({"args": {"limit": 1}}, "does not return a function"),
    "def f(limit): ...": ({}, "Give a fixed value in its args"),
    "def f(completions): ...": ({"columns": {"reward_mode": "gold"}}, 'Did you mean "reward_model"?'),
    "from swift.plugin import orms\norms['f'] = lambda texts, solution: 0": ({"dialect": "swift"}, "rename a column"),
}


@pytest.mark.parametrize("source", sample_of(REFUSED, "def f(text, gold): ...", "def f(completions, /): ..."))
def test_a_signature_that_cannot_be_called_is_refused_before_any_call(tmp_path, write, source):
    options, message = REFUSED[source]
    write("r.py", source)
    scoring = Scoring(tmp_path, VERL_ROW, rewards=[{"use": "r.py:f", **options}])
    with pytest.raises(headway.InputError, match=re.escape(message)), scoring:
        pass


def test_each_failure_keeps_its_own_exception_stack_and_advice(tmp_path, write):
    write(
        "r.py",
        """
        def parse(): raise ValueError("not a number")
        def narrow(completions): ...
        def f(completions, **kwargs):
            if completions == ["value"]: parse()
            if completions == ["key"]: return kwargs["gold"]
            if completions == ["signature"]: return narrow(completions, **kwargs)
            if completions == ["debugger"]: breakpoint()
            kwargs["log_extra"]("short", [])
            kwargs["log_metric"]("ratio", float("nan"))
            return [1]
        """,
    )
    with Scoring(tmp_path, rewards=[{"use": "r.py:f", "batch": "sample"}]) as scoring:
        (group,) = scoring.score(["value", "key", "signature", "debugger", "fine"])
    failures = [score.failure for score in group.scores]
    assert failures[:2] == ["f: raised ValueError: not a number", "f: raised KeyError: 'gold'"]
    value, key, signature, debugger = (i for i in scoring.notes.incidents if i.kind == "reward-f-raised")
    assert "in parse" in value.evidence["Stack"]
    assert "in parse" not in key.evidence["Stack"]
    assert "Return None" in value.advice
    assert 'columns = { its_name = "gold" }' in key.advice
    assert "Its signature does not fit" in signature.advice
    assert "no terminal" in debugger.advice
    assert {incident.step for incident in scoring.notes.incidents} == {1}
    assert '0 values of "short"' in scoring.notes.text
    assert "logged nan as ratio" in scoring.notes.text


def test_raw_text_has_special_tokens_and_the_thought_that_the_template_opened(tmp_path):
    from headway.config import settings
    from headway.data.renderer import Renderer
    from headway.model_ref import ModelRefs, locate

    models.write(tmp_path)
    tokenizer = models.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained(tmp_path)
    model = locate(str(tmp_path), "model")
    reply = reply_of(tokenizer.encode("hm</think>4 STOP<|end|>"))

    def read(prompt, stop=()):
        task = Task(row=0, prompt="", prompt_ids=np.array(tokenizer.encode(prompt), np.int32), columns={})
        given = {"model": "m", "data": ["x"], "rewards": ["length"], "sampling": {"stop": list(stop)}}
        return Renderer(settings.load(None, given), ModelRefs(policy=model, tokenizer=model)).raw_text(task, reply)

    assert read("<|start|>assistant\n<think>\n") == "<think>\nhm</think>4 STOP"
    assert read("<think></think>", stop=[" STOP"]) == "hm</think>4"


def test_check_shows_where_a_reward_failed(project):
    project.reward("def gold(): return {}['answer']\ndef low(completions): return gold()")
    output = project.here("check", "run.toml", code=2)
    assert re.search(r'rewards.py", line \d+, in gold\n', output)
