"""The memory plan against measured peaks, and how many rows it lets the sampler decode."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from bench.gpu import shapes
from headway import protocol
from headway.config import settings
from headway.inference.builtin import engine
from headway.inference.builtin.scheduler import Scheduler
from headway.inference.builtin.sequence import Sequence
from headway.learner.worker import LearnerWorker
from headway.model_ref import ModelRefs, locate
from kit.gpu import EVERYTHING, on_gpu
from kit.local import group
from kit.runs import sample_of

pytestmark = pytest.mark.xdist_group("large")  # one at a time: each may take half of a GPU
SIMULATED = os.environ.get("SIMCUDA") == "1"
RECIPES = {
    "LoRA": {},
    "full": {"lora": {"rank": 0}},
    "4-bit": {"quantize": "4bit"},
    "PPO": {"algorithm": {"name": "ppo", "epochs": 1}, "kl": {"coef": 0.1}, "lora": {"rank": 0}, "critic": "own"},
    "LoRA with checkpointing": {"memory": {"activation_checkpointing": True}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shapes.write("tiny" if SIMULATED else "Qwen2.5-1.5B", str(tmp_path_factory.mktemp("model")))
    yield folder
    shutil.rmtree(folder)


def measure_step(model, given, prompt_tokens, new_tokens):
    """Return the learner, and the planned and measured bytes of each phase of a step whose replies run to the limit."""
    sizes = {"prompts_per_step": 4, "group_size": 4, "sampling": {"max_new_tokens": new_tokens}}
    memory = {"micro_batch_tokens": 2 * (prompt_tokens + 4 * new_tokens)} | given.get("memory", {})
    critic = {"critic": {"model": model}} if "critic" in given else {}
    before = torch.cuda.memory_allocated()
    local = on_gpu(model, prompt_tokens=prompt_tokens, **given | sizes | critic | {"memory": memory})
    (plan,) = local.answer(protocol.PlanMemory(load=local.requests[0])).devices
    planned = {name: sum((plan.resident | parts).values()) for name, parts in plan.phases.items()}

    prompts, measured = np.random.default_rng(0).integers(3, 2000, (4, prompt_tokens)).tolist(), {}
    torch.cuda.reset_peak_memory_stats()
    replies = local.sample(prompts, count=4, eos=[], max_new_tokens=new_tokens)
    measured["sampling"] = torch.cuda.max_memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    local.teach([group(p, own, [0.0, 1.0, 3.0, 2.0]) for p, own in zip(prompts, replies, strict=True)], keep=False)
    measured["learning"] = torch.cuda.max_memory_allocated() - before
    return local, planned, measured


@pytest.mark.parametrize("recipe", sample_of(RECIPES, "LoRA", "full"))
def test_the_plan_is_within_15_percent_of_the_peak(model, recipe, record_property):
    if recipe == "4-bit":
        pytest.importorskip("bitsandbytes")
    local, planned, measured = measure_step(model, RECIPES[recipe], *((128, 48) if SIMULATED else (256, 256)))
    ratios = {phase: planned[phase] / measured[phase] for phase in planned}
    record_property(f"planned ÷ measured memory, {recipe}", {phase: round(x, 2) for phase, x in ratios.items()})
    assert local.warnings == []
    assert max(planned.values()) / max(measured.values()) == pytest.approx(1, abs=0.15)
    assert ratios["sampling"] > 0.85  # it may be higher, since a graph's pool is reserved and not allocated


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["tiny hybrid", "tiny Mamba2"])
def test_the_plan_for_a_hybrid_is_within_30_percent_of_the_peak(tmp_path, sim, shape, record_property):
    local, planned, measured = measure_step(shapes.write(shape, str(tmp_path)), {}, 128, 48)
    ratios = {phase: planned[phase] / measured[phase] for phase in planned}
    record_property(f"planned ÷ measured memory, {shape}", {phase: round(x, 2) for phase, x in ratios.items()})
    assert local.warnings == []
    assert ratios["learning"] == pytest.approx(1, abs=0.3) and ratios["sampling"] > 0.85


@pytest.mark.skipif(SIMULATED, reason="the model is too large for the simulator")
def test_a_model_of_8b_parameters_gets_every_feature(tmp_path, record_property):
    if torch.cuda.get_device_properties(0).total_memory < 38 << 30:
        pytest.skip("needs 40 GB")
    try:
        local, planned, measured = measure_step(shapes.write("Qwen3-8B", str(tmp_path)), {}, 256, 128)
    finally:
        shutil.rmtree(tmp_path)
    record_property("load check of Qwen3-8B", {name: verdict.why for name, verdict in local.verdicts.items()})
    assert local.features == EVERYTHING
    assert max(planned.values()) / max(measured.values()) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_when_memory_is_short_a_lora_model_samples_with_no_second_copy(model, sim, monkeypatch):
    given = {"prompts_per_step": 64, "sampling": {"max_new_tokens": 2000}, "memory": {"micro_batch_tokens": 256}}
    peaks = {}
    for gpu_bytes in (1 << 30, 12 << 20):
        monkeypatch.setattr("headway.models.devices.capacity", lambda _, size=gpu_bytes: size)
        local = on_gpu(model, **given)
        sim.reset()
        local.sample([[5, 6, 7]], count=2)
        peaks[local.limits.merge] = sim.peak.value - sim.live.value
        assert "cuda_graphs" in local.features
    matrices = sum(p.nbytes for p in local.learner.policy.model.model.layers.parameters() if not p.requires_grad)
    assert peaks[False] < matrices < peaks[True]


def plan_for(tmp_path, **given):
    shapes.config("Qwen3-8B").save_pretrained(tmp_path)
    config = settings.load(None, {"model": str(tmp_path), "data": ["x"], "rewards": ["length"]} | given)
    source = locate(config.model, "model")
    rewards = tuple((source, "auto") for reward in config.rewards if reward.model)
    sources = ModelRefs(policy=source, tokenizer=source)
    load = protocol.Load(config=config, sources=sources, prompt_tokens=512, search_path=[], reward_models=rewards)
    return LearnerWorker().answer(protocol.PlanMemory(load=load, gpu_bytes=80 * 10**9))


def test_the_plan_counts_reward_models_a_sleeping_vllm_and_autocasts_copy(tmp_path):
    alone, beside = plan_for(tmp_path), plan_for(tmp_path, rewards=[{"model": str(tmp_path)}])
    assert 15e9 < beside.devices[0].parts["reward models"] < 18e9
    assert beside.limits.micro_batch_tokens < alone.limits.micro_batch_tokens
    assert "sleeping vLLM" in plan_for(tmp_path, sampler="vllm").devices[0].parts
    assert "sleeping vLLM" not in plan_for(tmp_path, sampler={"name": "vllm", "gpus": [1]}).devices[0].parts
    top = plan_for(tmp_path, lora={"rank": 0}, train_layers=4, memory={"activation_checkpointing": False})
    assert top.devices[0].parts["autocast's copy"] == pytest.approx(2 * 4 * 193e6, rel=0.01)  # 193M weights a layer


@pytest.mark.parametrize("spread", ["exponential", "log-normal"])
def test_qwen3_8b_on_80_gb_decodes_three_times_25_rows(tmp_path, spread, record_property):
    """64 groups of 8 replies, which average a third of their cap of 8,000 tokens. Reserving the cap fits 25 rows."""
    plan = plan_for(tmp_path, prompts_per_step=64, sampling={"max_new_tokens": 8000})
    random, limits, burst = np.random.default_rng(0), plan.limits, engine.BURST["cuda"]
    drawn = random.exponential(1, 512) if spread == "exponential" else random.lognormal(0, 0.6, 512)
    scale = min(range(1000, 4000), key=lambda scale: abs(np.minimum(drawn * scale, 8000).mean() - 8000 / 3))
    sequences = [Sequence(np.full(512, number // 8, np.int32), 0, 8000) for number in range(512)]
    lengths = dict(zip(sequences, np.clip(drawn * scale, 1, 8000).astype(int).tolist(), strict=True))
    scheduler = Scheduler(
        page_size=engine.PAGE_SIZE["cuda"], max_rows=limits.sampling_rows, prefill_tokens=limits.micro_batch_tokens
    )
    scheduler.grow(engine.cache_pages(scheduler, sequences, limits))
    scheduler.add(sequences)

    counts = Counter()
    while scheduler.waiting or scheduler.running:
        if rows := scheduler.admit():
            tokens = 1
            counts["recomputed"] += sum(len(row.sequence.ids) - row.reused for row in rows)
        else:
            rows, tokens = scheduler.make_room(burst), burst
            counts["steps"] += burst
            counts["steps with a queue"] += burst * bool(scheduler.waiting)
            counts["rows with a queue"] += burst * bool(scheduler.waiting) * len(rows)
        for sequence in (row.sequence for row in rows):
            sequence.ids += [1] * min(tokens, lengths[sequence] - len(sequence.ids))
            sequence.finish = "eos" if len(sequence.ids) == lengths[sequence] else None
        scheduler.retire()

    total = sum(lengths.values())
    mean, while_full = total / counts["steps"], counts["rows with a queue"] / counts["steps with a queue"]
    record_property(
        f"rows of Qwen3-8B on 80 GB, {spread} lengths",
        f"{mean:.0f} on average, {while_full:.0f} while others wait;"
        f" {counts['recomputed'] / total:.0%} prefilled again",
    )
    assert plan.fits and not limits.merge
    assert mean >= 3 * 25
