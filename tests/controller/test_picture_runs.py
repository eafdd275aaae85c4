"""Whole runs on rows with pictures."""

import io
import json
import shutil

import pytest
from PIL import Image

import headway
from kit.pictures import with_pictures
from kit.runs import KILL, STOPPABLE, history, sample_of, weights
from kit.vision import png


@pytest.fixture
def seeing(project, tiny):
    return with_pictures(project, tiny("qwen2_5_vl"))


def pixels(n):
    return Image.open(io.BytesIO(png(n, 16 + 8 * n))).tobytes()


def test_pictures_reach_the_model_the_rewards_and_the_journal(seeing):
    seeing.reward(
        "def low(completion_ids, prompts, image, n, log_extra):\n"
        "    log_extra('seen', [[picture and picture.size, str(type(prompt[0]['content'][0]))]\n"
        "                       for picture, prompt in zip(image, prompts)])\n"
        "    assert image[0] is None or prompts[0][0]['content'][0]['image'] == image[0]\n"
        "    assert image[0] is None or len(set(map(id, image))) == len(image)\n"
        "    return plain(completion_ids)"
    )
    seeing.here(steps=4, eval={"data": "data.jsonl"})
    run = headway.open_run(seeing.out)
    assert seeing.incidents == []
    assert all(line["sampler_gap"] < 1e-4 and line["grad_norm"] > 0 for line in run.metrics()[1:])
    first, *_, second = run.episodes(1)
    assert (first.extras["seen"], second.extras["seen"]) == ([[16, 16], "<class 'dict'>"], [None, "<class 'str'>"])
    assert ([image.tobytes() for image in first.images], second.images) == ([pixels(0)], [])
    assert first.prompt[0]["content"] == [
        {"type": "image", "image": first.images[0]},
        {"type": "text", "text": "What is it?"},
    ]
    held_out = run.episodes(0, held_out=True)
    assert len({tuple(episode.sampler_logprobs[-2:]) for episode in held_out}) == 5  # two rows have no picture
    stored = {path.read_bytes() for path in seeing.out.glob("episodes/pictures/*")}
    assert stored == {png(n, 16 + 8 * n) for n in (0, 2, 3, 5)}


def test_a_resume_and_a_replay_need_no_original_file(seeing):
    seeing.reward(STOPPABLE)
    seeing.here(out="whole", checkpoint={"every": 100})
    seeing.stop_after(2, out="run")
    for path in seeing.folder.glob("*.png"):
        path.unlink()
    seeing.here()
    assert (weights(seeing.out), history(seeing.out)) == (
        weights(seeing.folder / "whole"),
        history(seeing.folder / "whole"),
    )

    shutil.rmtree(seeing.out / "cache")
    shutil.rmtree(seeing.out / "checkpoints" / "step-3")
    seeing.here("export", "run", "exported")
    assert weights(seeing.out) == weights(seeing.folder / "whole")


def test_a_damaged_picture_has_its_step_sampled_again(seeing):
    seeing.here(checkpoint={"every": 100})
    before = weights(seeing.out)
    (path,) = (path for path in seeing.out.glob("episodes/pictures/*") if path.read_bytes() == png(5, 56))
    path.write_bytes(png(0, 56))
    shutil.rmtree(seeing.out / "checkpoints" / "step-3")
    shutil.rmtree(seeing.out / "final")
    episode = headway.open_run(seeing.out).episodes(3)[-1]
    with pytest.raises(headway.InputError, match=f"{path.name} is missing or damaged"):
        episode.images  # noqa: B018
    seeing.here()
    assert (seeing.incidents, weights(seeing.out), path.read_bytes()) == (["damaged-journal"], before, png(5, 56))


def test_check_counts_the_tokens_and_eval_prints_no_bytes(seeing):
    assert "pictures  6 to 16 tokens each" in seeing.here("check", "run.toml")
    output = seeing.here("eval", seeing.settings["model"], "--data", "data.jsonl", "--rewards", "length", "--json")
    part = json.loads(output[output.index("{") :])["replies"][0]["prompt"][0]["content"][0]
    assert part["image"].startswith("<picture ")


def test_an_incident_names_a_picture_and_holds_none(seeing):
    seeing.reward("def low(completion_ids, n):\n    assert n[0]\n    return plain(completion_ids)")
    seeing.here(steps=1)
    incident = seeing.incident("*low-raised")
    assert ("<picture " in incident, "PNG" in incident) == (True, False)


def test_a_url_is_downloaded_only_if_allowed(seeing, server):
    seeing.write_rows("data.jsonl", [{"prompt": "Hi", "image": server.url}])
    assert ("set images.urls = true" in seeing.here(code=2), server.requests) == (True, 0)
    assert ("is none of PNG" in seeing.here(code=2, images={"urls": True}), server.requests) == (True, 1)


def test_a_setting_for_pictures_is_idle_without_any(project):
    assert "images.urls has no effect" in project.here("check", "run.toml", images={"urls": True})


def test_a_text_only_model_exits_2(seeing, tiny):
    assert "data.jsonl, line 1 has a picture, and" in seeing.here(model=tiny(), code=2)


@pytest.mark.parametrize(
    ("shard", "train_encoder"), sample_of([(False, False), (False, True), (True, False), (True, True)], (True, True))
)
def test_two_learners_of_which_one_has_no_picture_learn_as_one_does(seeing, shard, train_encoder):
    """In steps 1 and 3, one prompt of the two has no picture."""
    seeing.here(out="alone", images={"train_encoder": train_encoder})
    seeing.run(out="run", cluster={"learners": 2, "shard": shard})
    assert seeing.incidents == []
    for together, alone in zip(seeing.metrics, headway.open_run(seeing.folder / "alone").metrics(), strict=True):
        assert together["reward"] == alone["reward"]
        assert together["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("moment", sample_of(["journal:_store", "pictures:PictureStore.write"], "journal:_store"))
def test_a_run_that_is_killed_while_it_journals_ends_with_the_same_bits(seeing, moment):
    """The kill comes in step 3, after or before its pictures are written. By then their own files have gone."""
    seeing.here(out="whole", checkpoint={"every": 100})
    remove_originals = "[os.unlink(name) for name in os.listdir() if name.endswith('.png')]"
    seeing.run(out="run", faults=[{"at": f"headway.store.{moment}", "call": 3, "do": f"{remove_originals}; {KILL}"}])
    assert not list(seeing.folder.glob("*.png"))
    assert weights(seeing.out) == weights(seeing.folder / "whole")


@pytest.mark.slow
@pytest.mark.from_scratch
def test_the_controller_may_import_torch_for_a_processor(seeing):
    """On transformers 5.17, preparing a picture needs it."""
    fault = {"at": "headway.models.processor:Processor.encode", "do": "import torch"}
    seeing.run(steps=1, faults=[fault])
    assert seeing.incidents == []
