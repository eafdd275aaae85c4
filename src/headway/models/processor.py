"""A multimodal model's processor, for pictures alone. The controller counts their tokens with it too."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headway.errors import InputError, did_you_mean
from headway.model_ref import ModelRef
from headway.picture import Picture, Pictures, PlacedPicture
from headway.utils.text import summarize

CONFIG_FILES = ("processor_config.json", "preprocessor_config.json")  # its own, and its image processor's
_REMEMBERED = 16_384  # pictures and sizes whose tokens are kept


class Expansion(NamedTuple):
    """The text that takes the place of a picture's placeholder."""

    text: str
    parts: int  # how often `token_id` is in it
    before: int  # its tokens before the first of those
    after: int  # and after the last


def reads_pictures(model_config: Any) -> bool:
    return getattr(model_config, "image_token_id", None) is not None


class Processor:
    """Turns a picture into tokens and pixel values, with transformers' processor for the model.

    Its parts for video and sound are left out, since they need torchvision and more. Pillow prepares the pixels, so
    that a run gets the same ones wherever it is resumed.
    """

    def __init__(self, model: ModelRef, tokenizer: Any, options: Mapping[str, Any], *, trust_remote_code: bool) -> None:
        """`options` replace settings of the processor or of its image processor. Raises InputError."""
        import transformers
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

        model_config = model.root.load(transformers.AutoConfig, trust_remote_code=trust_remote_code)
        if not reads_pictures(model_config) or type(model_config) not in PROCESSOR_MAPPING:
            raise InputError(f"{model.name} does not read pictures. Use a vision-language model.")
        self.token_id: int = model_config.image_token_id  # stands in the text for each part of a picture
        try:
            self.inner = _load(PROCESSOR_MAPPING[type(model_config)], _with_processor(model), tokenizer, options)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The image processor of {model.name} cannot be loaded. {summarize(error)}") from None
        # The processor has defaults of its own for some options, which would win over its image processor's.
        own_options = _own_options(type(self.inner))
        self._image_options = {name: value for name, value in options.items() if name not in own_options}
        self.placeholder: str = self.inner.image_token  # what the chat template writes for a picture
        self.marker = self.placeholder  # the same, with the tokens that Qwen's template puts round it
        around = [getattr(model_config, f"vision_{end}_token_id", None) for end in ("start", "end")]
        if None not in around:
            self.marker = self.placeholder.join(tokenizer.convert_ids_to_tokens(around))
        self._expansions: dict[str | tuple[int, int], Expansion] = {}  # by key, and by size

    def inputs(self, picture: Picture) -> dict[str, Any]:
        """Return the model's inputs for a text that is just this picture, as numpy arrays."""
        return dict(self._call(picture, return_tensors="np"))

    def process(self, text: str, pictures: Sequence[Picture], **options: Any) -> Any:
        """Call transformers' processor on one text and its pictures."""
        images = [[picture.open() for picture in pictures]]
        return self.inner(text=[text], images=images, add_special_tokens=False, **self._image_options, **options)

    def encode(
        self, text: str, pictures: Sequence[Picture], *, add_special_tokens: bool = False
    ) -> tuple[list[int], Pictures]:
        """Tokenize a text that has one placeholder for each picture. Raises ValueError if it has more or fewer."""
        pieces = text.split(self.placeholder)
        if len(pieces) != len(pictures) + 1:
            raise ValueError(f"it has {len(pieces) - 1} of {self.placeholder} for {len(pictures)} pictures")
        expansions = [self.expansion(picture) for picture in pictures]
        expanded = pieces[0] + "".join(
            expansion.text + piece for expansion, piece in zip(expansions, pieces[1:], strict=True)
        )
        ids = self._ids(expanded, add_special_tokens=add_special_tokens)
        places = np.flatnonzero(np.equal(ids, self.token_id)).tolist()
        if len(places) != sum(expansion.parts for expansion in expansions):
            raise ValueError(f"its text holds {self.inner.tokenizer.decode(self.token_id)}, which stands for a picture")
        placed = []
        done = 0
        for picture, expansion in zip(pictures, expansions, strict=True):
            placed.append(PlacedPicture(picture, places[done], places[done + expansion.parts - 1] + 1))
            done += expansion.parts
        return ids, tuple(placed)

    def extent(self, placed: PlacedPicture) -> range:
        """Return the tokens that belong to a picture, with those that mark its beginning and its end."""
        expansion = self.expansion(placed.picture)
        marks = 1 if self.marker != self.placeholder else 0
        return range(max(placed.start - expansion.before - marks, 0), placed.stop + expansion.after + marks)

    def collapsed(self, ids: Sequence[int], pictures: Pictures) -> list[int]:
        """Return the tokens with one placeholder for each picture, for a server that expands them itself.

        A picture's first and last token may hold text of its neighbours too, as Gemma's line breaks do. So the tokens
        of the pictures, and no others, are decoded and encoded again.
        """
        runs: list[tuple[int, int, list[str]]] = []  # of pictures that share tokens: start, stop and their texts
        for picture, start, stop in pictures:
            expansion = self.expansion(picture)
            first = max(start - expansion.before, 0)
            texts: list[str] = []
            if runs and first < runs[-1][1]:
                first, _, texts = runs.pop()
            runs.append((first, stop + expansion.after, [*texts, expansion.text]))
        short: list[int] = []
        done = 0
        for start, stop, texts in runs:
            text = self.inner.tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)
            for expanded in texts:
                text = text.replace(expanded, self.placeholder, 1)
            short += [*ids[done:start], *self._ids(text)]
            done = stop
        return [*short, *ids[done:]]

    def expansion(self, picture: Picture) -> Expansion:
        """Return what replaces this picture's placeholder. Raises ValueError if the processor refuses the picture.

        It depends only on the picture's size, so the pixels are prepared once for each size.
        """
        expansion = self._expansions.get(picture.key)
        if expansion is None:
            try:
                size = picture.open().size
                expansion = self._expansions.get(size) or self._expand(picture)
            except Exception as error:
                raise ValueError(f"the model's processor refused a picture ({summarize(error)})") from None
            if len(self._expansions) >= _REMEMBERED:
                self._expansions.clear()
            self._expansions.update({picture.key: expansion, size: expansion})
        return expansion

    def _expand(self, picture: Picture) -> Expansion:
        found = self._call(picture, return_text_replacement_offsets=True)
        text = found["text_replacement_offsets"][0][0]["replacement"]
        ids = self._ids(text)
        places = np.flatnonzero(np.equal(ids, self.token_id)).tolist()
        return Expansion(text, parts=len(places), before=places[0], after=len(ids) - 1 - places[-1])

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self.inner.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _call(self, picture: Picture, **options: Any) -> Any:
        return self.process(self.placeholder, [picture], **options)


def chat_template_of(model: ModelRef) -> Any:
    """Return the chat template that is saved with a model's processor, or None. It loads no processor."""
    from transformers.processing_utils import ProcessorMixin

    model = _with_processor(model)
    try:
        stored, _ = ProcessorMixin.get_processor_dict(model.name, revision=model.revision or "main")
    except (OSError, ValueError):
        return None
    return stored.get("chat_template")


def with_options(files: Mapping[str, bytes], model_config: Any, options: Mapping[str, Any]) -> dict[str, bytes]:
    """Return those of a processor's files that these options change, so that a result prepares pictures alike."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if not options or files.keys().isdisjoint(CONFIG_FILES):
        return {}
    own_options = _own_options(PROCESSOR_MAPPING[type(model_config)])
    whole, for_images = (json.loads(files.get(name, b"{}")) for name in CONFIG_FILES)
    for name, value in options.items():
        if name in own_options:
            whole[name] = value
        else:  # newer checkpoints keep the image processor's settings inside the processor's
            whole.get("image_processor", for_images)[name] = value
    changed = zip(CONFIG_FILES, (whole, for_images), strict=True)
    return {name: json.dumps(settings, indent=2).encode() for name, settings in changed if settings}


def _own_options(kind: Any) -> set[str]:
    """Return the names of a processor's own settings, as opposed to its image processor's."""
    arguments = inspect.signature(kind.__init__).parameters
    return set(arguments) - {*kind.get_attributes(), "self", "kwargs", "chat_template"}


def _with_processor(model: ModelRef) -> ModelRef:
    """Return the model to load the processor from. An adapter may come with one, or rely on its base's."""
    if model.base and model.existing_files(CONFIG_FILES):
        return model
    return model.root


def _load(kind: Any, model: ModelRef, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    own_options = _own_options(kind)
    image_options = {name: value for name, value in options.items() if name not in own_options}
    images = _image_processor(model, image_options)
    known = own_options | set(images.valid_kwargs.__annotations__)
    for name in options:
        if name not in known:
            raise InputError(f"images.processor: {kind.__name__} has no option {name}.{did_you_mean(name, known)}")

    stored, _ = kind.get_processor_dict(model.name, revision=model.revision or "main")
    settings = {name: value for name, value in (stored | dict(options)).items() if name in own_options}
    given = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    return _with_optional_parts(kind)(**given, **settings, chat_template=stored.get("chat_template"))


def _image_processor(model: ModelRef, options: Mapping[str, Any]) -> Any:
    """Load the image processor that uses Pillow.

    transformers 5.17 hides the auto class and some of these when torchvision is missing, though they do not use it. So
    they are taken from their own modules.
    """
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES, AutoImageProcessor

    try:
        return model.load(AutoImageProcessor, backend="pil", **options)
    except ValueError:
        name = IMAGE_PROCESSOR_MAPPING_NAMES.get(model.root.model_type, {}).get("pil")
        module = f"transformers.models.{model.root.model_type}.image_processing_pil_{model.root.model_type}"
        if not (name and importlib.util.find_spec(module)):
            raise
        return model.load(getattr(importlib.import_module(module), name), **options)


@functools.cache
def _with_optional_parts(kind: Any) -> Any:
    """Return a processor class that takes None for the parts that pictures do not need."""

    def check(self: Any, name: str, part: object) -> object:
        return part and kind.check_argument_for_proper_class(self, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
