"""A sequence classifier as a reward."""

import pytest
import transformers

from headway.config import settings
from headway.model_ref import locate
from headway.rewards.pools import plan_pools
from headway.runtime.process.supervised import Launch
from kit import models


def test_batch_size_bounds_a_pass(tmp_path):
    folder = models.write(tmp_path, head=transformers.AutoModelForSequenceClassification, num_labels=1)

    def score(batch_size):
        rewards = [{"model": folder, "batch_size": batch_size, "name": "model"}]
        config = settings.load(None, {"model": "m", "data": ["x"], "rewards": rewards})
        launch = Launch(role="user-code", module="", patience=config.patience, folder=None)
        (plan,) = plan_pools(
            config, launch, None, models={folder: locate(folder, "model")}, tokenizer=None, device="cpu"
        )
        reward, passes = plan.functions["model"].load("model").call, []
        reward._model.register_forward_hook(lambda _, __, output: passes.append(len(output.logits)))
        return reward(["Row"] * 5, ["a", "bb", "ccc", "dddd", ""]), passes

    (together, large), (apart, small) = score(8), score(2)
    assert (large, small) == ([5], [2, 2, 1])
    assert together == pytest.approx(apart, abs=1e-5)
