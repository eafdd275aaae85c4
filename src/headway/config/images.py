"""The settings for pictures."""

from __future__ import annotations

from typing import Any

from headway.config.schema import Table


class Images(Table):
    """Pictures in the data and in tool results, for a vision-language model."""

    processor: dict[str, Any] = {}
    """Options for the model's processor, such as `max_pixels` for Qwen or `do_image_splitting` for SmolVLM."""
    train_encoder: bool = False
    """Train (or adapt) the vision tower and its projector too. A picture is then encoded anew in every pass."""
