"""A multimodal model's processor, for pictures alone. It needs no torch, so the controller can count their tokens."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headway.errors import InputError, did_you_mean
from headway.model_ref import ModelRef
from headway.picture import Picture, Pictures, PlacedPicture
from headway.utils.text import summarize

_REMEMBERED = 4096  # pictures whose tokens are kept, so that they are not prepared again in the next epoch


class Processor:
    """Turns a picture into tokens and pixel values, with transformers' processor for the model.

    Its parts for video and sound are left out, since they need torchvision and more. Pillow prepares the pixels, so
    that a run gets the same ones wherever it is resumed.
    """

    def __init__(self, model: ModelRef, tokenizer: Any, options: Mapping[str, Any], *, trust_remote_code: bool) -> None:
        """`options` replace settings of the processor or of its image processor. Raises InputError."""
        import transformers
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

        model_config = model.load(transformers.AutoConfig, trust_remote_code=trust_remote_code)
        if getattr(model_config, "image_token_id", None) is None or type(model_config) not in PROCESSOR_MAPPING:
            raise InputError(f"{model.name} does not read pictures. Use a vision-language model.")
        self.token_id: int = model_config.image_token_id  # stands in the text for each part of a picture
        try:
            self.inner = _load(PROCESSOR_MAPPING[type(model_config)], model, tokenizer, options)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The image processor of {model.name} cannot be loaded. {summarize(error)}") from None
        self.placeholder: str = self.inner.image_token  # what the chat template writes for a picture
        self._expansions: dict[str, tuple[str, int]] = {}

    def inputs(self, picture: Picture) -> dict[str, Any]:
        """Return the model's inputs for a text that is just this picture, as numpy arrays."""
        return dict(self._call(picture, return_tensors="np"))

    def encode(self, text: str, pictures: Sequence[Picture]) -> tuple[list[int], Pictures]:
        """Tokenize a text that has one placeholder for each picture. Raises ValueError if it has more or fewer."""
        pieces = text.split(self.placeholder)
        if len(pieces) != len(pictures) + 1:
            raise ValueError(f"it has {len(pieces) - 1} of {self.placeholder} for {len(pictures)} pictures")
        expansions = [self._expansion(picture) for picture in pictures]
        expanded = pieces[0] + "".join(
            tokens + piece for (tokens, _), piece in zip(expansions, pieces[1:], strict=True)
        )
        ids = self.inner.tokenizer(expanded, add_special_tokens=False, verbose=False)["input_ids"]
        places = np.flatnonzero(np.equal(ids, self.token_id)).tolist()
        if len(places) != sum(count for _, count in expansions):
            raise ValueError(f"its text holds {self.inner.tokenizer.decode(self.token_id)}, which stands for a picture")
        placed = []
        done = 0
        for picture, (_, count) in zip(pictures, expansions, strict=True):
            placed.append(PlacedPicture(picture, places[done], places[done + count - 1] + 1))
            done += count
        return list(ids), tuple(placed)

    def _expansion(self, picture: Picture) -> tuple[str, int]:
        """Return the text that replaces this picture's placeholder, and how often `token_id` is in it."""
        if picture.key not in self._expansions:
            if len(self._expansions) == _REMEMBERED:
                del self._expansions[next(iter(self._expansions))]
            found = self._call(picture, return_text_replacement_offsets=True)
            text = found["text_replacement_offsets"][0][0]["replacement"]
            self._expansions[picture.key] = text, list(found["input_ids"][0]).count(self.token_id)
        return self._expansions[picture.key]

    def _call(self, picture: Picture, **options: Any) -> Any:
        return self.inner(text=[self.placeholder], images=[[picture.open()]], add_special_tokens=False, **options)


def _load(kind: Any, model: ModelRef, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    import transformers

    arguments = list(inspect.signature(kind.__init__).parameters)
    parts = kind.get_attributes()
    own_options = set(arguments) - {*parts, "self", "kwargs", "chat_template"}
    image_options = {name: value for name, value in options.items() if name not in own_options}
    images = model.load(transformers.AutoImageProcessor, backend="pil", **image_options)
    known = own_options | set(images.valid_kwargs.__annotations__)
    for name in options:
        if name not in known:
            raise InputError(f"images.processor: {kind.__name__} has no option {name}.{did_you_mean(name, known)}")

    stored, _ = kind.get_processor_dict(model.name, revision=model.revision or "main")
    settings = {name: value for name, value in (stored | dict(options)).items() if name in own_options}
    given = dict.fromkeys(parts) | {"image_processor": images, "tokenizer": tokenizer}
    return _with_optional_parts(kind)(**given, **settings, chat_template=stored.get("chat_template"))


@functools.cache
def _with_optional_parts(kind: Any) -> Any:
    """Return a processor class that takes None for the parts that pictures do not need."""

    def check(self: Any, name: str, part: object) -> object:
        return part and kind.check_argument_for_proper_class(self, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
