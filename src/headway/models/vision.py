"""Give a multimodal model its pictures, each encoded once however many sequences and passes hold it.

The model is first run on a picture alone, as far as its language model, and what it would hand to that is kept. Later
passes give it no pixels. They put those features in at the picture's tokens instead. This needs no code for each
family, and a placeholder token that the model happens to sample stays a mere token.
"""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.errors import InputError
from headway.models import devices
from headway.models.anatomy import encoder_parameters, language_model_of
from headway.models.patching import replace_forward
from headway.models.prefix_tree import Indices
from headway.models.processor import Processor
from headway.models.tokens import Context, Tokens
from headway.picture import Picture, Pictures

CACHED_BYTES = 2 << 30  # of features, in the CPU's memory
_CACHED_POSITIONS = 4096  # pictures


class _ReachedLanguageModelError(Exception):
    """Ends a pass over a picture alone. It carries the language model's arguments."""


class Vision:
    """Encodes a model's pictures, and knows the positions and the attention that their tokens get."""

    def __init__(self, model: Any, processor: Processor, device: torch.device) -> None:
        self.processor = processor
        self._device = device
        self._multimodal = model.base_model
        self._language_model = language_model_of(model)
        self.has_grid_positions = hasattr(self._multimodal, "get_rope_index")  # Qwen's time, row and column
        self._is_trained = any(parameter.requires_grad for parameter in encoder_parameters(model).values())
        self._features: OrderedDict[str, Tensor] = OrderedDict()  # by key, the least recently used first
        self._cached_bytes = 0
        self._positions: dict[str, Indices] = {}

        # In Gemma, a picture's tokens also attend to its later ones. The model is told of them by this argument.
        self.two_way_argument: str | None = None
        self.two_way_in_full_layers = model.config.model_type == "gemma3"  # and not only in those with a window
        if self.two_way_in_full_layers:
            self.two_way_argument = "token_type_ids"
        elif getattr(model.config.get_text_config(), "use_bidirectional_attention", None) == "vision":
            self.two_way_argument = "mm_token_type_ids"

    def tokens(self, contexts: Sequence[Context]) -> list[Tokens]:
        """Return the sequences of one pass, with their pictures' parts numbered alike in all."""
        parts: dict[Picture, range] = {}
        count = 0
        sequences = []
        for context in contexts:
            ids = context.ids.copy()
            for picture, start, stop in context.pictures:
                places = start + np.flatnonzero(ids[start:stop] == self.processor.token_id)
                if picture not in parts:
                    parts[picture] = range(count, count + len(places))
                    count += len(places)
                ids[places] = -1 - np.asarray(parts[picture])
            sequences.append(Tokens(ids, self._positions_of(context), parts))
        return sequences

    def position_offset(self, pictures: Pictures) -> int:
        """Return by how much the position of a token after these pictures exceeds the number of tokens before it."""
        if not self.has_grid_positions:
            return 0
        return sum(int(self._grid(picture).max()) + 1 - (stop - start) for picture, start, stop in pictures)

    def _positions_of(self, context: Context) -> Indices:
        """Return [time], or [time, 3] on a grid. There, text goes on from the highest coordinate of a picture."""
        if not self.has_grid_positions:
            return np.arange(len(context.ids))
        positions = np.arange(len(context.ids))[:, None].repeat(3, axis=1)
        for placed in context.pictures:
            positions[placed.start : placed.stop] = positions[placed.start] + self._grid(placed.picture)
            positions[placed.stop :] += self.position_offset((placed,))
        return positions

    def _grid(self, picture: Picture) -> Indices:
        """Return the positions of a picture's tokens, [tokens, 3], counted from its first."""
        if picture.key not in self._positions:
            if len(self._positions) == _CACHED_POSITIONS:
                del self._positions[next(iter(self._positions))]
            inputs = self.processor.inputs(picture)
            names = ("input_ids", "mm_token_type_ids", "image_grid_thw")
            positions, _ = self._multimodal.get_rope_index(**{name: torch.as_tensor(inputs[name]) for name in names})
            grid = positions[:, 0].T.numpy()[inputs["input_ids"][0] == self.processor.token_id]
            self._positions[picture.key] = grid - grid.min()
        return self._positions[picture.key]

    @contextlib.contextmanager
    def showing(self, tokens: Tokens) -> Iterator[None]:
        """Put the pictures' features into the language model's next pass, which is over these tokens."""
        is_due = bool(tokens.in_picture.any())

        def forward(own: Any, **arguments: Any) -> Any:
            nonlocal is_due
            if is_due:  # only once, since `generate` calls this again for each new token
                is_due = False
                arguments = self._with_features(tokens, arguments)
            return own(**arguments)

        with contextlib.ExitStack() as undo:
            replace_forward(self._language_model, functools.partial(forward, self._language_model.forward), undo)
            yield

    def _with_features(self, tokens: Tokens, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the language model's arguments with the pictures in them.

        They are encoded only now, within the model's pass, since that is when FSDP has gathered the encoder's weights.
        """
        places = np.flatnonzero(tokens.in_picture)
        wanted = -1 - tokens.ids.flatten()[places]
        rows = np.zeros_like(wanted)  # where each wanted part lies among the features
        features: list[Tensor] = []
        for picture, parts in tokens.parts.items():
            own = (parts.start <= wanted) & (wanted < parts.stop)
            if own.any():
                rows[own] = sum(map(len, features)) + wanted[own] - parts.start
                features.append(self._features_of(picture, len(parts)))
        embeddings = arguments["inputs_embeds"]
        shown = torch.cat(features).index_select(0, self._upload(rows)).to(embeddings.dtype)
        with_pictures = embeddings.flatten(0, 1).index_copy(0, self._upload(places), shown[:, 0])
        arguments = arguments | {"inputs_embeds": with_pictures.view_as(embeddings)}
        if shown.shape[1] > 1:
            arguments["visual_pos_masks"] = devices.upload(
                tokens.in_picture.reshape(embeddings.shape[:2]), self._device
            )
            arguments["deepstack_visual_embeds"] = shown[:, 1:].unbind(1)
        return arguments

    def _features_of(self, picture: Picture, parts: int) -> Tensor:
        if self._is_trained:
            return self._encode(picture, parts)
        if picture.key not in self._features:
            with torch.no_grad():
                self._features[picture.key] = self._encode(picture, parts).cpu()
            self._cached_bytes += self._features[picture.key].nbytes
        self._features.move_to_end(picture.key)
        features = self._features[picture.key]
        while self._cached_bytes > CACHED_BYTES:
            self._cached_bytes -= self._features.popitem(last=False)[1].nbytes
        return features.to(self._device)

    def _encode(self, picture: Picture, parts: int) -> Tensor:
        """Return [parts, depth, width]: the embeddings, and then what Qwen3-VL adds after each of its first layers."""

        def stop(**arguments: Any) -> None:
            raise _ReachedLanguageModelError(arguments)

        inputs = self.processor.inputs(picture)
        places = np.flatnonzero(inputs["input_ids"][0] == self.processor.token_id)
        if len(places) != parts:
            raise InputError(
                f"A picture that had {parts} tokens when it was sampled now has {len(places)}. "
                "Resume with the version of transformers that the run began with."
            )
        given = {name: devices.upload(np.asarray(array), self._device) for name, array in inputs.items()}
        given["position_ids"] = self._upload(np.arange(inputs["input_ids"].shape[1])[None])  # or Qwen keeps its own
        with contextlib.ExitStack() as undo:
            replace_forward(self._language_model, stop, undo)
            try:
                self._multimodal(**given, use_cache=False)
            except _ReachedLanguageModelError as reached:
                arguments = reached.args[0]
        embeddings = arguments["inputs_embeds"][0].index_select(0, self._upload(places))
        added = [layer.to(embeddings.dtype) for layer in arguments.get("deepstack_visual_embeds") or ()]
        return torch.stack([embeddings, *added], dim=1)

    def _upload(self, integers: Any) -> Tensor:
        return devices.upload(np.asarray(integers, np.int64), self._device)
