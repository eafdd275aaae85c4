"""What the judge and a reward model get of an episode's pictures."""

import base64
from dataclasses import replace

import pytest

import headway
from headway import content
from headway.picture import Picture
from headway.rewards.requests import RewardRequests
from headway.types import Rollout
from headway.workers.calls import Signature
from kit.scoring import Scoring, reply_of
from kit.vision import png

A, B = Picture.of(png(1)), Picture.of(png(2))


def rollouts(scoring):
    """Return two episodes on a text prompt with picture A. In the first, a tool shows B and A."""
    task = replace(scoring.task(0), columns={"n": 0, "image": A})
    turns = [[{"role": "tool", "content": content.of([B, A])}], []]
    return [
        Rollout(
            group=0,
            task=task,
            text=text,
            completion=replace(reply_of([7]), messages=[*before, {"role": "assistant", "content": text}]),
        )
        for text, before in zip("xy", turns, strict=True)
    ]


def test_the_judge_gets_each_picture_once(tmp_path, judge):
    with Scoring(tmp_path, rewards=[], judge=judge.settings) as scoring:
        (group,) = scoring.score_rollouts([rollouts(scoring)])
    ((text, first, label, second),) = (request["messages"][-1]["content"] for request in judge.requests)
    sent = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in (first, second)]
    assert (sent, label["text"]) == ([A.data, B.data], "\npicture 2:")
    assert [text["text"].count(f'"image": "picture {n}"') for n in (1, 2)] == [2, 1]
    assert group.scores[0].total > group.scores[1].total


@pytest.mark.parametrize("status", [400, 500])
def test_a_judge_that_takes_no_pictures_is_named(tmp_path, judge, status):
    judge.mode = f"blind {status}"
    with (
        Scoring(tmp_path, rewards=[], judge=judge.settings) as scoring,
        pytest.raises(headway.InputError, match=r"takes no pictures: .*not supported.*judge.images = false"),
    ):
        scoring.score_rollouts([rollouts(scoring)])


def test_a_judge_can_be_sent_only_the_text(tmp_path, judge):
    judge.mode = "blind 400"
    with Scoring(tmp_path, rewards=[], judge=judge.settings | {"images": False}) as scoring:
        (group,) = scoring.score_rollouts([rollouts(scoring)])
    assert (group.failed, judge.requests[0]["messages"][-1]["content"].count("[picture]")) == (0, 3)


def test_a_reward_model_gets_text(tmp_path):
    scoring = Scoring(tmp_path, rewards=[{"model": "owner/classifier"}])
    signature = Signature(required=[], accepted=["prompts", "completions"])
    requests = RewardRequests(scoring.config.rewards[0], signature)
    first, _ = rollouts(scoring)
    chat = replace(first, task=replace(first.task, prompt=first.task.messages))
    call = requests.call([chat], None)
    assert [message["content"] for message in call.prompts[0] + call.completions[0]] == ["Row 0", "", "x"]
