"""The controller's side of the load check: what it remembers, and how it settles between ranks."""

import asyncio

import pytest
import torch

from headway.learner.client.feature_trials import FeatureTrials
from headway.learner.client.limits import tightest
from headway.protocol import DropFeature, FeatureVerdict, Limits, PendingFeatures
from headway.runtime.reporter import Reporter
from headway.store import features
from kit.local import Local


def check(folder, *, dies_at=None, platform="a GPU", fails_on_rank_1=None, unwanted=None):
    """Run the check on two ranks as a new controller would. Return the features that are on, and its requests."""
    requests = []

    async def ask(build, what):
        requests.append(request := build())
        assert features.read(folder).trying == request.feature  # noted before it is tried
        if request.feature == dies_at:
            raise SystemError
        return [
            FeatureVerdict(request.feature, True, ""),
            FeatureVerdict(request.feature, request.feature != fails_on_rank_1, ""),
        ]

    ranks = [PendingFeatures(["a", "b", "c"], {}, platform), PendingFeatures(["a", "b", "c"], unwanted or {}, platform)]
    verdicts = asyncio.run(FeatureTrials(Reporter(folder, lambda _: None), 10).run(ranks, ask))
    return [verdict.feature for verdict in verdicts if verdict.on], requests


def test_a_feature_that_ends_the_whole_run_twice_is_left_off_on_that_platform(tmp_path):
    for _ in range(2):  # once may be chance, and passing clears the count
        with pytest.raises(SystemError):
            check(tmp_path, dies_at="b")
        assert check(tmp_path)[0] == ["a", "b", "c"]
    for _ in range(2):
        with pytest.raises(SystemError):
            check(tmp_path, dies_at="b")
    assert check(tmp_path, dies_at="b")[0] == check(tmp_path)[0] == ["a", "c"]
    assert features.read(tmp_path).features["b"]["why"] == "the run ended 2 times in a row while trying it"
    assert check(tmp_path, platform="another GPU")[0] == ["a", "b", "c"]


@pytest.mark.parametrize("text", ["", "[1]", '{"crashed": 3}'])
def test_a_damaged_record_is_started_afresh(tmp_path, text):
    (tmp_path / features.NAME).write_text(text)
    assert check(tmp_path)[0] == ["a", "b", "c"]


def test_ranks_never_differ_in_their_features_or_limits(tmp_path):
    on, requests = check(tmp_path, fails_on_rank_1="a", unwanted={"c": "memory is short"})
    assert on == ["b"]
    assert DropFeature("a") in requests and all(request.feature != "c" for request in requests)
    roomy = Limits(micro_batch_tokens=9, sampling_rows=2, cache_tokens=9, activation_checkpointing=False, merge=True)
    short = Limits(micro_batch_tokens=9, sampling_rows=4, cache_tokens=5, activation_checkpointing=True, merge=False)
    assert tightest([roomy, short]) == Limits(
        micro_batch_tokens=9, sampling_rows=2, cache_tokens=5, activation_checkpointing=True, merge=False
    )


def test_the_check_leaves_no_trace_in_the_weights(tiny):
    local = Local(tiny())
    assert all(not weight.any() for name, weight in local.weights().items() if "lora_B" in name)
    assert all(p.grad is None and p.dtype == torch.float32 for p in local.learner.parameters.values())


def test_a_feature_that_is_switched_off_takes_with_it_those_that_need_it(tiny):
    local = Local(tiny(), features={"paged_cache": False})
    assert local.verdicts["decode_kernel"].why == "it needs paged_cache"
    assert local.loaded.shared and not local.warnings
    ours, theirs = (x.sample([[5, 6, 7]])[0][0] for x in (local, Local(tiny())))
    assert ours.ids.tolist() == theirs.ids.tolist()
