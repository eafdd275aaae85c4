"""A sequence classifier as a reward."""

import pytest
import transformers

from headway.config import settings
from headway.model_ref import locate
from headway.rewards.pools import plan_pools
from headway.runtime.process.supervised import Launch
from kit import models


def load(folder, **options):
    rewards = [{"model": folder, "name": "model", **options}]
    config = settings.load(None, {"model": "m", "data": ["x"], "rewards": rewards})
    launch = Launch(role="user-code", module="", patience=config.patience, folder=None)
    (plan,) = plan_pools(config, launch, None, models={folder: locate(folder, "model")}, tokenizer=None, device="cpu")
    return plan.functions["model"].load("model").call


def test_a_thought_is_read_once(tmp_path):
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    head = transformers.AutoModelForSequenceClassification
    reward = load(models.write(tmp_path, head=head, template=template, num_labels=1))
    message = {"role": "assistant", "content": "<think>a</think>b"}
    plain, with_parts = reward(["Row"] * 2, [[message], [message | {"reasoning_content": "a", "answer_content": "b"}]])
    assert with_parts == pytest.approx(plain, abs=1e-6)


def test_batch_size_bounds_a_pass(tmp_path):
    folder = models.write(tmp_path, head=transformers.AutoModelForSequenceClassification, num_labels=1)

    def score(batch_size):
        reward, passes = load(folder, batch_size=batch_size), []
        reward._model.register_forward_hook(lambda _, __, output: passes.append(len(output.logits)))
        return reward(["Row"] * 5, ["a", "bb", "ccc", "dddd", ""]), passes

    (together, large), (apart, small) = score(8), score(2)
    assert (large, small) == ([5], [2, 2, 1])
    assert together == pytest.approx(apart, abs=1e-5)
