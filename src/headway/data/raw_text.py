"""A reply as the model wrote it, for a reward with `raw = true`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from headway.types import Completion, Task
from headway.utils.progress import tick

_OPENED_THOUGHT = re.compile(r"[<\[][\w:|]*think\w*\|?[>\]]\s*\Z", re.I)  # <think>, <seed:think>, [THINK]
_LONGEST_OPENING = 16  # tokens


def raw_text(tokenizer: Any, task: Task, completion: Completion, stop: Sequence[str]) -> str:
    """Return the last turn with its special tokens, after any tag with which the template opened its thoughts."""

    def decode(ids: Any) -> str:
        return str(tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    tick()
    start = len(completion.ids) - (completion.turns[-1] if completion.turns else 0)
    opening = _OPENED_THOUGHT.search(
        decode(np.concatenate([task.prompt_ids, completion.ids[:start]])[-_LONGEST_OPENING:])
    )
    text = decode(completion.ids[start : -1 if completion.finish == "eos" else None])
    text = text[: min((at for end in stop if (at := text.find(end)) >= 0), default=None)]
    return (opening[0] if opening else "") + text
