"""Runs from releases that loaded Qwen3.5's language model alone, and trained Gemma 3's tower, still go on."""

import json

import pytest
import safetensors.numpy
import transformers

from headway import protocol
from headway.models import loading
from kit.adapters import assert_same_logits, load_whole
from kit.local import Local
from kit.runs import history, sample_of

CASES = [("qwen3_5", 4), ("qwen3_5", 0), ("gemma3", 0), ("gemma3", 4)]


@pytest.mark.parametrize(("kind", "rank"), sample_of(CASES, ("qwen3_5", 4), ("gemma3", 0)))
def test_such_a_run_evaluates_exports_and_resumes(project, tiny, monkeypatch, kind, rank):
    if project.launches:
        pytest.skip("the earlier release is imitated in this process")
    base = tiny(kind)
    with monkeypatch.context() as earlier:
        earlier.setattr(loading, "_auto_class", lambda *_: transformers.AutoModelForCausalLM)
        earlier.setattr(loading, "_freeze_encoder", lambda *_, **__: None)
        project.here(model=base, lora={"rank": rank}, eval={"data": "data.jsonl", "limit": 4}, out="whole", steps=3)
        project.here(out="run", steps=2)
        trained = Local(str(project.out / "final"), fast_path=False).learner.policy.model
    stored = safetensors.numpy.load_file(project.out / "checkpoints/step-2/weights-00000.safetensors")
    if kind == "qwen3_5":
        assert any(name.startswith("policy.model.layers.") for name in stored)
    else:
        assert any("vision_tower" in name for name in stored) == (rank == 0)

    assert_same_logits(Local(str(project.out / "final"), fast_path=False).learner.policy.model, trained)
    project.here("export", "run", "exported")
    assert_same_logits(load_whole(project.folder / "exported", base), trained)
    output = project.here("eval", "run", "--json")
    assert json.loads(output[output.index("{") :])["reward"] == project.metrics[-1]["eval_reward"]
    project.here(steps=3)
    last, expected = history(project.out)[-1], history(project.folder / "whole")[-1]
    for name in ("reward", "grad_norm", "eval_reward"):
        assert last[name] == pytest.approx(expected[name], rel=1e-4)
    load_whole(project.out / "final", base)


def test_a_replay_from_step_0_starts_from_the_same_adapter(tiny, monkeypatch):
    now = Local(tiny("qwen3_5"), fast_path=False).weights()
    monkeypatch.setattr(loading, "_auto_class", lambda *_: transformers.AutoModelForCausalLM)
    earlier = Local(tiny("qwen3_5"), fast_path=False).weights()
    assert all(a.equal(b) for a, b in zip(now.values(), earlier.values(), strict=True))


def test_a_checkpoint_with_weights_that_have_no_place_is_refused(tiny, tmp_path):
    Local(tiny(), fast_path=False).learner.save(tmp_path)
    fewer = Local(tiny(), lora={"targets": ["q_proj"]}, fast_path=False)
    refusal = fewer.host.answer(protocol.Restore(tmp_path))
    assert refusal.cause == "input" and "no place for its policy.model.layers.0.mlp.down_proj" in refusal.message
