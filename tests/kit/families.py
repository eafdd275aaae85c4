"""Compare a learner with plain transformers and PEFT, for any family of model."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from headway import protocol
from headway.picture import Picture, shifted
from headway.types import TrainingSample
from kit import vision
from kit.local import Local, assert_same_gradient

# Long enough for a hybrid to fork its state twice: after what the prompts share, and after each prompt.
_SYSTEM = "Answer the question in a few words, and say nothing else at all, please. "
_QUESTION = " What is there to be seen in it, if anything?"


# By the name in the manual's table.
FAMILIES = {
    "Llama, SmolLM2": "llama",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Mistral": "mistral",
    "GPT-2": "gpt2",
    "Gemma 2": "gemma2",
    "Mixtral": "mixtral",
    "Qwen3-MoE": "qwen3_moe",
    "GPT-OSS": "gpt_oss",
    "Qwen3-Next": "qwen3_next",
    "LFM2": "lfm2",
    "Nemotron-H": "nemotron_h",
    "Qwen3.5": "qwen3_5",
    "Qwen2.5-VL": "qwen2_5_vl",
    "Qwen3-VL": "qwen3_vl",
    "SmolVLM": "idefics3",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "Mistral 3": "mistral3",
    "BLOOM": "bloom",
    "Mamba": "mamba",
}
READS_PICTURES = [kind for kind in vision.FAMILIES if kind != "mistral3"]  # whose processor needs torchvision
_PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def assert_in_the_manual(family, **cells):
    """Compare what was found with the manual's table of models. `make docs` has it written there instead."""
    lines = _PAGE.read_text().split("\n")
    header = next(number for number, line in enumerate(lines) if line.startswith("| family |"))
    columns = [name.strip().replace(" ", "_") for name in lines[header].strip("|").split("|")]
    end = lines.index("", header)
    number = next((n for n in range(header, end) if lines[n].startswith(f"| {family} |")), end)
    written = dict(zip(columns, [cell.strip() for cell in lines[number].split("|")[1:-1]], strict=False))
    row = dict.fromkeys(columns, "") | written | {"family": family} | cells
    if os.environ.get("WRITE_DOCS"):
        lines[number : min(number + 1, end)] = [f"| {' | '.join(row.values())} |"]
        _PAGE.write_text("\n".join(lines))
    else:
        assert written == row, "Run `make docs`."


def learner(tiny, kind, **given):
    if kind == "gemma4" and transformers.__version__.startswith("5.17."):
        pytest.importorskip("torchvision", reason="Gemma 4's processor needs it in this version of transformers")
    local = Local(tiny(kind), pictures=kind in READS_PICTURES, **given).perturb()
    assert local.learner.policy.vision or kind not in READS_PICTURES, local.learner.policy.why_no_vision
    return local


class Truth:
    """The model with a learner's weights, in float32 on the CPU, run on one whole sequence at a time."""

    def __init__(self, local):
        policy = local.learner.policy
        self.processor = policy.vision and policy.vision.processor
        multimodal = policy.model.config.model_type in vision.FAMILIES
        kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(local.config.model, attn_implementation="eager")
        if policy.adapter:
            peft.get_peft_model(self.model, policy.adapter.peft_config["default"])
        self.model.eval().requires_grad_(False)
        self.trained = {f"policy.{name}": self.model.get_parameter(name) for name in policy.trained}
        for name, weight in local.weights().items():
            self.trained[name].requires_grad_().data.copy_(weight.cpu())

    def logprobs(self, prompt_ids, ids, pictures=()):
        """Return the log-probs of `ids`. `pictures` are all those among the prompt and `ids`."""
        tokens = torch.tensor([[*prompt_ids, *ids]])
        logits = self.model(input_ids=tokens, **self._pixels(tokens, pictures), use_cache=False).logits
        return logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)[range(len(ids)), list(ids)]

    def _pixels(self, tokens, pictures):
        if not pictures:
            return {}
        images = [placed.picture.open() for placed in pictures]
        text = " ".join([self.processor.placeholder] * len(images))
        inputs = dict(self.processor.inner(text=[text], images=[images], return_tensors="pt"))
        del inputs["input_ids"], inputs["attention_mask"]
        types = (tokens == self.processor.token_id).long()
        return {name: types if name.endswith("token_type_ids") else value for name, value in inputs.items()}

    def gradient(self, samples):
        loss = 0
        for s in samples:
            logprobs = self.logprobs(s.prompt_ids, s.ids, s.prompt_pictures + shifted(s.pictures, len(s.prompt_ids)))
            loss = loss - s.weight * (logprobs[s.loss_mask] * torch.tensor(s.advantages)).sum()
        found = torch.autograd.grad(loss, list(self.trained.values()), allow_unused=True)
        return {name: gradient for name, gradient in zip(self.trained, found, strict=True) if gradient is not None}


def encode(local, text, *seeds):
    """Return the ids of a text in which each `{}` is a picture, and where those lie. Odd seeds give tall pictures."""
    if not seeds:
        return np.array(local.host._tokenizer(text.replace("{}", ""))["input_ids"], np.int32), ()
    processor = local.learner.policy.vision.processor
    pictures = [Picture.of(vision.png(seed, *((16, 32) if seed % 2 else (24, 16)))) for seed in seeds]
    ids, placed = processor.encode(text.replace("{}", processor.placeholder), pictures)
    return np.array(ids, np.int32), placed


def prompts(local):
    """The first two differ only in their picture, if the model reads any. The last is short, and has none."""
    if not local.learner.policy.vision:
        return [encode(local, text) for text in (f"{_SYSTEM}A{_QUESTION}", f"{_SYSTEM}B{_QUESTION}", "Hi")]
    text = f"{_SYSTEM}{{}}{_QUESTION}"
    return [encode(local, text, 0), encode(local, text, 2), encode(local, "{} or {}?", 1, 0), encode(local, "Hi")]


def samples(local):
    """Groups whose replies begin alike or differ in length. One has a tool result, with a picture if possible."""
    random = np.random.default_rng(0)
    made = []
    for group, (prompt_ids, placed) in enumerate(prompts(local)):
        for ids in ([7, 8, 9, 0], [7, 8, 5, 5, 5, 5, 5, 0], [0]):
            fields = {"prompt_ids": prompt_ids, "prompt_pictures": placed, "ids": np.array(ids, np.int32)}
            made.append(TrainingSample(group=group, loss_mask=np.ones(len(ids), np.bool_), weight=0.1, **fields))
    ids, placed = encode(local, "a: {} so", *([3] if local.learner.policy.vision else []))
    made[1] = replace(made[1], ids=ids, pictures=placed, loss_mask=np.isin(range(len(ids)), [0, len(ids) - 1]))
    return [replace(sample, advantages=random.normal(size=sample.trained_tokens)) for sample in made]


def gradient(local, batch):
    request = protocol.Update(
        batches=[batch], lr=0, critic_lr=0, kl_coef=0, value_weight=0, policy=True, limits=local.limits
    )
    optimizer = local.learner._optimizer
    while True:
        local.learner.gradient(request)
        found = {n: p.grad / optimizer.loss_scale for n, p in local.learner.parameters.items() if p.grad is not None}
        if all(part.isfinite().all() for part in found.values()) or not optimizer.lower_loss_scale():
            return found


def logprobs(local, batch):
    wanted = {"old": True, "reference": False, "values": False}
    request = protocol.ComputeLogprobs(batches=[batch], limits=local.limits, temperature=1.0, **wanted)
    return [outputs["old_logprobs"] for outputs in local.answer(request)]


def requests(local, count=2, new_tokens=6):
    return [
        protocol.GenerationRequest(prompt_ids=ids, prompt_pictures=placed, seed=seed, max_new_tokens=new_tokens)
        for ids, placed in prompts(local)
        for seed in range(count)
    ]


def _options(local):
    """Replies end at a placeholder too, since plain transformers cannot read one that has no picture."""
    policy = local.learner.policy
    ends = frozenset([policy.vision.processor.token_id] if policy.vision else [])
    return {"sampling": local.config.sampling, "eos_ids": ends, "limits": local.limits, "greedy": False}


def sample(local, generations):
    return local.answer(protocol.Sample(generations=generations, **_options(local)))


def turns(local, generations):
    """Sample these turns in the session that is under way."""
    new, done = dict(enumerate(generations)), {}
    while len(done) < len(generations):
        done |= local.answer(protocol.SampleTurns(turns=new, ended=[], anew=False, longest=999, **_options(local)))
        new = {}
    return [done[number] for number in range(len(generations))]


@torch.no_grad()
def sampling_errors(truth, generations, completions):
    errors = []
    for request, completion in zip(generations, completions, strict=True):
        count = len(completion.ids_without_eos)
        pictures = request.prompt_pictures + shifted(request.earlier_pictures, len(request.prompt_ids))
        own = truth.logprobs([*request.prompt_ids, *request.earlier], completion.ids[:count], pictures)
        errors += np.abs(own.numpy() - completion.logprobs[:count]).tolist()
    return np.array(errors)


def assert_equals_transformers(local, *, logprob_error=1e-4, gradient_error=2e-4):
    """Check the learner's log-probs and gradient, and the sampler's log-probs. Errors of log-probs are means."""
    truth, batch = Truth(local), samples(local)
    with torch.no_grad():
        errors = []
        for s, ours in zip(batch, logprobs(local, batch), strict=True):
            own = truth.logprobs(s.prompt_ids, s.ids, s.prompt_pictures + shifted(s.pictures, len(s.prompt_ids)))
            errors += np.abs(own[s.loss_mask].numpy() - ours).tolist()
    assert np.mean(errors) < logprob_error
    assert_same_gradient(gradient(local, batch), truth.gradient(batch), gradient_error)
    generations = requests(local)
    assert sampling_errors(truth, generations, sample(local, generations)).mean() < logprob_error
