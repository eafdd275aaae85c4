"""The check that a picture reaches the model as it does when transformers is given its pixels."""

from __future__ import annotations

import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from headway.config.tables import Sampling
from headway.learner.load_check import probes
from headway.models import devices
from headway.models.policy import PolicyModel
from headway.models.processor import Processor
from headway.picture import Picture
from headway.protocol import GenerationRequest
from headway.types import TrainingSample

_SIZE = (224, 56)  # few tiles, and rows and columns that differ in number
_PROMPT = "Look at this. {} What is it?"
_COMPLETION = " It is a picture of some colours."


@torch.no_grad()
def learner_gap(policy: PolicyModel, processor: Processor) -> float:
    """Return how far the learner's log-probs after a picture are from those of the model run in the ordinary way."""
    picture = _picture()
    prompt = _PROMPT.format(processor.placeholder)
    inputs = processor.process(prompt + _COMPLETION, [picture], return_tensors="np")
    prompt_ids, placed = processor.encode(prompt, [picture])
    ids = inputs["input_ids"][0].astype(np.int32)
    completion = ids[len(prompt_ids) :]
    everything = np.ones(len(completion), np.bool_)
    batch = [
        TrainingSample(
            group=0, prompt_ids=ids[: len(prompt_ids)], prompt_pictures=placed, ids=completion, loss_mask=everything
        )
    ]
    ours, _ = policy.logprobs(policy.features(batch), batch, temperature=1.0)
    policy.release()

    with policy.own_attention(), policy.autocast():
        given = {name: devices.upload(np.asarray(array), policy.device) for name, array in inputs.items()}
        logits = policy.model(**given, use_cache=False, logits_to_keep=len(completion) + 1).logits
    policy.release()
    logits = logits[0, -len(completion) - 1 : -1].float()
    own = logits.log_softmax(-1).gather(1, policy.tensor(completion)[:, None])[:, 0]
    return float((ours - own).abs().mean())


def sampler_gap(policy: PolicyModel, processor: Processor, sampling: Sampling) -> float:
    """Sample after a picture, and return how far the sampler's log-probs are from the learner's."""
    ids, placed = processor.encode(_PROMPT.format(processor.placeholder), [_picture()])
    request = GenerationRequest(prompt_ids=np.array(ids, np.int32), prompt_pictures=placed, seed=1, max_new_tokens=4)
    return probes.gap_in_sampling(policy, [request, replace(request, seed=2)], sampling)


def _picture() -> Picture:
    """Return a picture of a few coloured blocks."""
    colours = np.random.default_rng(0).integers(0, 256, (2, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(_SIZE, Image.Resampling.NEAREST).save(file, "PNG")
    return Picture.of(file.getvalue())
