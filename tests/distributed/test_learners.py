"""Several learners, as real processes, learn what one does."""

import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headway
from headway.learner import packing
from headway.types import TrainingSample
from kit import models
from kit.local import Local, uneven_groups
from kit.runs import Project, sample_of

PPO = {"algorithm": {"name": "ppo", "minibatches": 2}, "kl": {"coef": 0.1}}
RECIPES = {
    "grpo-lora": {"kl": {"coef": 0.1}, "eval": {"data": "data.jsonl", "limit": 2}},
    "grpo-weights": {"lora": {"rank": 0}, "prompts_per_step": 1, "group_size": 2},  # so a rank has nothing at all
    "ppo-lora": PPO | {"critic": {"head_start": 1}},
    "ppo-weights": PPO | {"lora": {"rank": 0}, "memory": {"micro_batch_tokens": 20, "activation_checkpointing": True}},
}
# Adam's first steps follow the sign of the gradient, which would blow rounding up unless ε is large.
COMMON = {"steps": 4, "optimizer": {"lr": 1e-2, "eps": 1e-3}}
QUICK = [("grpo-lora", 2, False)]  # the quick tests below shard ppo-weights between 2 and 3
LAYOUTS = sample_of(
    [(recipe, count, shard) for recipe in RECIPES for count in (2, 3) for shard in (False, True)], *QUICK
)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny):
    """alone(recipe) is that recipe's project, trained by one learner."""
    done = {}

    def train(recipe):
        if recipe not in done:
            done[recipe] = Project(tmp_path_factory.mktemp(recipe), tiny())
            critic = {"critic": {"model": tiny("gpt2")}} if recipe == "ppo-weights" else {}
            done[recipe].run(**COMMON | RECIPES[recipe] | critic)
        return done[recipe]

    return train


def assert_same_run(ours, theirs):
    """AdamW's moments are running means of the gradients, so comparing them compares every step's."""
    for line, expected in zip(ours.metrics, theirs.metrics, strict=True):
        for name in expected.keys() & {"reward", "eval_reward", "loss", "grad_norm", "kl", "entropy", "value_loss"}:
            assert line[name] == pytest.approx(expected[name], rel=2e-3, abs=2e-5), (name, line["step"])
    for stem in ("weights", "optimizer"):
        a, b = (
            safetensors.numpy.load_file(p.out / f"checkpoints/step-4/{stem}-00000.safetensors") for p in (ours, theirs)
        )
        assert a.keys() == b.keys()
        for name in b:
            assert np.linalg.norm(a[name] - b[name]) <= 2e-3 * np.linalg.norm(b[name]) + 1e-6, name


def final_logits(project):
    kind = (
        peft.AutoPeftModelForCausalLM
        if (project.out / "final/adapter_config.json").exists()
        else transformers.AutoModelForCausalLM
    )
    return kind.from_pretrained(project.out / "final")(torch.tensor([[5, 6, 7]])).logits


@pytest.mark.parametrize(("recipe", "count", "shard"), LAYOUTS)
def test_any_number_of_learners_gives_the_same_run(project, alone, recipe, count, shard):
    expected = alone(recipe)
    output = project.run(**expected.settings | {"cluster": {"learners": count, "shard": shard}}).output
    assert f"{count} learners ({'sharded' if shard else 'replicated'})" in output
    assert_same_run(project, expected)
    torch.testing.assert_close(final_logits(project), final_logits(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize("shard", sample_of([False, True], True))
def test_sequence_parallel_gradients_are_the_plain_ones(project, alone, shard):
    expected = alone("ppo-weights")
    memory = {"sequence_parallel": True, "activation_checkpointing": shard, "micro_batch_tokens": 50}
    project.run(**expected.settings | {"cluster": {"learners": 3, "shard": shard, "offload": shard}, "memory": memory})
    assert_same_run(project, expected)


@pytest.mark.parametrize("kind", sample_of(["qwen3_next", "nemotron_h", "gemma4_text", "gpt_oss"], "qwen3_next"))
def test_sharded_learners_give_the_same_run_for_other_architectures(project, tmp_path_factory, tiny, kind):
    """The prompts are long enough for a hybrid to fork its state, which ranks do a different number of times."""
    given = COMMON | {"model": tiny(kind), "lora": {"rank": 0}, "system_prompt": "Answer in a few words, please."}
    expected = Project(tmp_path_factory.mktemp(kind), tiny(kind))
    expected.here(**given)
    project.run(**given | {"cluster": {"learners": 2, "shard": True}})
    assert_same_run(project, expected)
    assert project.incidents == expected.incidents


def test_a_hybrid_is_refused_sequence_parallelism(tiny):
    local = Local(tiny("lfm2")).limit(sequence_parallel=True)
    with pytest.raises(AssertionError, match="Sequence parallelism cannot split a hybrid"):
        local.teach(uneven_groups())


def test_a_run_resumes_on_any_number(project, alone):
    expected = alone("ppo-weights")
    for steps, cluster in (
        (1, {"learners": 3, "shard": True}),
        (2, {"learners": 1}),
        (4, {"learners": 2, "shard": True}),
    ):
        project.run(**expected.settings | {"steps": steps, "cluster": cluster})
        shutil.rmtree(project.out / "episodes")  # so that nothing but the checkpoint can carry the run over
    assert_same_run(project, expected)


@pytest.mark.parametrize("shard", sample_of([False, True], True))
def test_a_rank_with_only_empty_replies_keeps_step(project, tmp_path, tiny, shard):
    empty = "if args[0].prompt_ids[4] % 2: args[0].ids.clear(); args[0].logprobs.clear()"  # those to every other row
    settings = COMMON | {
        "faults": [{"at": "headway.inference.builtin.sequence:Sequence.completion", "do": empty, "times": 9999}],
        "shuffle": False,
    }
    expected = Project(tmp_path / "alone", tiny())
    for own, cluster in ((expected, {}), (project, {"learners": 2, "shard": shard})):
        own.reward("def low(completion_ids): return [sum(ids) / 1000 for ids in completion_ids]")
        own.run(cluster=cluster, **settings)
    assert sorted(not any(e.trained) for e in headway.open_run(project.out).episodes(1)) == [False] * 4 + [True] * 4
    assert_same_run(project, expected)


@pytest.mark.slow
def test_no_rank_allocates_the_whole_model_to_load_it(project):
    model = models.write(project.folder / "big", hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    size = (project.folder / "big" / "model.safetensors").stat().st_size
    note = "print(open('/proc/self/status').read().split('RssAnon:')[1].split()[0], file=open('memory', 'a'))"
    moments = [("loading:load", False), ("policy:PolicyModel.shard", False), ("policy:PolicyModel.shard", True)]
    faults = [{"at": f"headway.models.{at}", "after": after, "do": note, "rank": "1"} for at, after in moments]
    project.run(model=model, cluster={"learners": 3, "shard": True}, steps=1, faults=faults)
    before, loaded, sharded = (1024 * int(line) for line in (project.folder / "memory").read_text().split())
    assert loaded - before < 0.2 * size
    assert sharded - before < 0.6 * size


@pytest.mark.slow
def test_episodes_with_turns_run_on_sharded_learners(calling):
    project = calling(models.call("ping"))
    (project.folder / "tools.py").write_text("def ping(): return 'pong'")
    project.run(tools=["tools.py:ping"], cluster={"learners": 2, "shard": True})
    assert all(line["sampler_gap"] < 1e-4 < line["tool_calls"] for line in project.metrics)


@given(
    st.lists(st.tuples(st.integers(1, 300), st.lists(st.integers(1, 90), min_size=1, max_size=6)), max_size=9),
    st.integers(2, 6),
)
def test_work_is_dealt_whole_level_and_balanced(groups, hands):
    items = [
        TrainingSample(
            group=number,
            prompt_ids=np.zeros(prompt),
            ids=np.zeros(n),
            loss_mask=np.ones(n, bool),
            sampler_logprobs=np.zeros(n),
        )
        for number, (prompt, lengths) in enumerate(groups)
        for n in lengths
    ]
    dealt = packing.deal(items, 9999, hands, shared=True, level=True)
    assert sorted(id(item) for own in dealt for batch in own for item in batch) == sorted(map(id, items))
    assert len({len(own) for own in dealt}) == 1
    loads = [sum(packing.size(batch, shared=True) for batch in own if batch) for own in dealt]
    assert max(loads) <= sum(loads) / hands + max((prompt + sum(lengths) for prompt, lengths in groups), default=0)
