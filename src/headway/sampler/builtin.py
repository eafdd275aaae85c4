"""The built-in sampler, which runs on the learner's own weights."""

from __future__ import annotations

import contextlib

import torch

from headway.core.protocol import Sample
from headway.core.types import Reply
from headway.model.network import Network
from headway.sampler import plain
from headway.sampler.drawing import Decode, Draft, Drawer
from headway.sampler.merged import merged_weights
from headway.sampler.shared import SharedSampler


@torch.no_grad()
def sample(network: Network, request: Sample, decode: Decode) -> list[list[Reply]]:
    """Return each query's replies. Nothing is kept between calls, so no cache can outlive an update."""
    rows, drawer = request.limits.sampling_rows, Drawer(request, decode)
    groups = [[Draft(query.prompt_ids, seed) for seed in query.seeds] for query in request.queries]
    families = [group[start : start + rows] for group in groups for start in range(0, len(group), rows)]
    with merged_weights(network, min(rows, 32)) if request.limits.merge else contextlib.nullcontext():
        if network.shared:
            SharedSampler(network, request, drawer, families).run()
        else:
            for family in families:
                plain.sample_family(network, drawer, family, request.sampling.max_new_tokens)
    return [[draft.reply() for draft in group] for group in groups]
