"""GSPO (Zheng et al., 2025): GRPO with one ratio for a whole completion, the geometric mean of its tokens' ratios.

That ratio stays much nearer to 1 than a token's does, so the clip is narrower.
"""

from headway.algorithms.preset import Preset

PRESET = Preset(
    name="gspo",
    settings={"scale": "group", "ratio": "sequence", "aggregation": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
)
