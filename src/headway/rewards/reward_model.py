"""A sequence classifier as a reward. It lives in a user-code worker of its own, and is loaded once."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from headway.errors import InputError
from headway.models import devices, hub_kernels, loading
from headway.models.anatomy import blocks_of
from headway.rewards.calls import THOUGHT_ARGUMENTS
from headway.rewards.specs import RewardModelSpec
from headway.types import as_messages
from headway.utils.progress import tick
from headway.utils.text import summarize


class RewardModel:
    """Scores each prompt and completion with a sequence classifier. It is called like a reward function."""

    def __init__(self, spec: RewardModelSpec) -> None:
        device = devices.choose_device(spec.device, "a reward model's device")
        name = spec.model.name
        dtype = torch.float32 if device.type == "cpu" else devices.choose_dtype("auto", device)
        devices.use(device)
        hub_kernels.switch_off()
        options = {"trust_remote_code": spec.trust_remote_code}
        try:
            self._tokenizer = spec.tokenizer.load(
                AutoTokenizer, padding_side="right", truncation_side="left", **options
            )
            self._model, report = spec.model.load(
                AutoModelForSequenceClassification, dtype=dtype, device_map=device, output_loading_info=True, **options
            )
        except Exception as error:
            raise InputError(f"{name} cannot be loaded as a reward model. {summarize(error)}") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{name} has no trained {missing[0]}, so its scores would be random. Give a classifier.")
        loading.detach_from_files(self._model)
        config = self._model.config.get_text_config()
        self._label = _label(spec, {int(number): str(label) for number, label in config.id2label.items()})
        self._probability = spec.label is not None and not spec.logit
        positions = getattr(config, "max_position_embeddings", None) or 1 << 30
        self._limit = min(self._tokenizer.model_max_length, positions)
        # A decoder scores its last token, which it finds by the pad id; without one, texts must go singly.
        can_pad = self._tokenizer.pad_token_id is not None and self._tokenizer.pad_token_id == config.pad_token_id
        self._batch_size = spec.batch_size if can_pad else 1
        for block in blocks_of(self._model):
            block.register_forward_hook(lambda *_: tick())

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        rows = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        order = sorted(range(len(rows)), key=lambda n: len(rows[n]))
        scores = [0.0] * len(rows)
        for start in range(0, len(order), self._batch_size):
            members = order[start : start + self._batch_size]
            inputs = self._tokenizer.pad(
                {"input_ids": [rows[n] for n in members]}, padding=len(members) > 1, return_tensors="pt"
            )
            logits = self._model(**inputs.to(self._model.device)).logits.float()
            if self._probability:
                logits = logits.softmax(-1) if logits.shape[1] > 1 else logits.sigmoid()
            for member, score in zip(members, logits[:, self._label].tolist(), strict=True):
                scores[member] = score
        return scores

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        """Tokenize a prompt and its completion. Too long a text loses its beginning, so the completion is kept."""
        if not isinstance(completion, str):
            prompt = as_messages(prompt)
            # A chat template would write a thought twice if it were in `content` and in a field of its own.
            completion = [
                {key: message[key] for key in message if key not in THOUGHT_ARGUMENTS} for message in completion
            ]
        templated = isinstance(prompt, list) and bool(self._tokenizer.chat_template)
        if templated:
            text = self._tokenizer.apply_chat_template(prompt + completion, tokenize=False)
        elif isinstance(prompt, str):
            text = prompt + completion
        else:
            text = "\n".join(str(message["content"]) for message in prompt + completion)
        encoded = self._tokenizer(text, add_special_tokens=not templated, truncation=True, max_length=self._limit)
        return list(encoded["input_ids"])


def _label(spec: RewardModelSpec, labels: dict[int, str]) -> int:
    """Return the index of the classifier's output that is the reward. Raises InputError."""
    if spec.label is None and len(labels) == 1:
        return 0
    for number, name in labels.items():
        if str(spec.label).lower() in (name.lower(), str(number)):
            return number
    wrong = "is a classifier" if spec.label is None else f'has no label "{spec.label}"'
    raise InputError(f"{spec.model.name} {wrong}. Set the reward's label to one of: {', '.join(labels.values())}.")
