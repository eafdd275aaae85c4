"""Dr. GRPO (Liu et al., 2025): GRPO with the loss divided by a constant, so that length does not weigh a token."""

from headway.algorithms.preset import Preset

PRESET = Preset(name="dr_grpo", settings={"aggregation": "constant", "clip_high": 0.2})
