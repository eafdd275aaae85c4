"""What the GPU tests share."""

import numpy as np

import headway
from headway.learner.load_check.features import FEATURES
from kit.local import Local, group, reply

EVERYTHING = set(FEATURES) - {"left_padding", "cpu_kernels"}  # the first is only for the plain sampler


def features_on(project):
    return {name for name, found in headway.open_run(project.out).status()["features"].items() if found["on"]}


def on_gpu(model, dtype="bfloat16", **given):
    return Local(model, device="cuda", dtype=dtype, **given)


def long_groups(lengths=((100, (150, 130, 3)), (20, (1, 70)))):
    """Branches that are longer than a kernel's tiles."""
    random = np.random.default_rng(0)
    return [
        group(
            random.integers(3, 250, prompt), [reply(random.integers(3, 250, n)) for n in own], random.random(len(own))
        )
        for prompt, own in lengths
    ]
