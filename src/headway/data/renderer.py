"""From rows and messages to token ids, and from sampled ids to text. Nothing else applies the chat template."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headway import content
from headway.config.config import Config
from headway.data import thoughts, tokenizer_files
from headway.data.byte_table import ByteTable
from headway.data.pictures import Urls
from headway.data.rows import Rows
from headway.errors import InputError
from headway.model_ref import ModelRef, ModelRefs
from headway.models.processor import Processor, chat_template_of, reads_pictures
from headway.picture import Picture, Pictures, between, shifted
from headway.types import Completion, Ids, Message, Parts, Prompt, Task, as_messages, with_row_pictures
from headway.utils.progress import tick
from headway.utils.text import summarize

OPENED_THOUGHT = re.compile(r"[<\[][\w:|]*think\w*\|?[>\]]\s*\Z", re.I)  # <think>, <seed:think>, [THINK]
_TAGS = ("<think>", "</think>")
_LONG_REPLY = 256  # tokens from which a ByteTable is worth building
_LONGEST_OPENING = 32  # tokens


class TemplateError(Exception):
    """The chat template refused the messages."""


class PictureRefusedError(TemplateError):
    """A picture in the messages cannot be turned into tokens."""


class UnusablePromptError(InputError):
    """One row cannot be turned into tokens. Others may be fine."""


class Decoded(NamedTuple):
    """A completion as text. `Rollout` and `Completion` say what each field is for."""

    text: str
    parts: Parts | None = None
    tagged_text: str = ""


class Renderer:
    """The tokenizer and its chat template, with the limits of the model that reads their tokens."""

    def __init__(self, config: Config, models: ModelRefs, first_with_pictures: str | None = None) -> None:
        """Load the tokenizer and read the model's limits. Raises InputError.

        `first_with_pictures` names a row that has a picture, if any has.
        """
        self._config = config
        policy = models.policy.root
        whole_config = tokenizer_files.load("AutoConfig", policy, config)
        model_config = whole_config.get_text_config()
        self.tokenizer = tokenizer_files.load("AutoTokenizer", models.tokenizer, config)
        self.vocabulary = getattr(model_config, "vocab_size", None) or len(self.tokenizer)
        if not tokenizer_files.has_vocabulary(self.tokenizer):
            raise InputError(f"{models.tokenizer.name} has no tokenizer files. Name one with `tokenizer`.")
        self.processor: Processor | None = None  # only if the model may be shown pictures
        self.patience = config.deadlines.stall  # seconds for preparing one picture
        self.urls = Urls(config.images.urls, config.deadlines.stall)
        self.pictures_unread = ""  # why a multimodal model is shown none in its turns, if that is so
        self.first_cropped: str | None = None  # the first row that lost a picture by being truncated
        if reads_pictures(whole_config):
            self._prepare_for_pictures(models.policy, in_data=bool(first_with_pictures))
        elif first_with_pictures:
            raise InputError(
                f"{first_with_pictures} has a picture, and {policy.name} reads only text. Use a vision-language model, "
                "or if the pictures are only for the rewards, give their column another name."
            )
        if config.chat_template:
            self.tokenizer.chat_template = config.chat_template
            self._check_own_template()
        if models.critic:
            tokenizer_files.check_critic_vocabulary(self.tokenizer, models.critic.root, config)

        self.eos_ids = tokenizer_files.eos_ids(self.tokenizer, policy, model_config, config)
        if max(config.sampling.eos_token_ids, default=0) >= self.vocabulary:
            raise InputError(f"sampling.eos_token_ids: the model has only ids below {self.vocabulary}.")

        new_tokens = config.sampling.max_new_tokens
        self.context: int = getattr(model_config, "max_position_embeddings", None) or 1 << 30
        self.limit = config.max_prompt_tokens or self.context - new_tokens  # on a prompt's tokens
        if self.limit < 1 or self.limit + new_tokens > self.context:
            raise InputError(
                f"The model reads at most {self.context} tokens, which leaves too few for a prompt beside "
                f"sampling.max_new_tokens = {new_tokens}. Lower that, or max_prompt_tokens if it is set."
            )

        # Whether text prompts get the chat template too.
        if config.chat is None:
            self.text_is_chat = bool(config.system_prompt) and bool(self.tokenizer.chat_template)
        else:
            self.text_is_chat = config.chat

    def _prepare_for_pictures(self, policy: ModelRef, *, in_data: bool) -> None:
        """Load the processor if the data has pictures or turns may bring some, and choose the chat template."""
        config = self._config
        # The processor's template is the one that was made for pictures. The tokenizer's may be for text alone.
        if not self.tokenizer.chat_template or (in_data and not config.tokenizer):
            self.tokenizer.chat_template = chat_template_of(policy) or self.tokenizer.chat_template
        if not (in_data or config.multi_turn):
            return
        try:
            options = config.images.processor
            self.processor = Processor(policy, self.tokenizer, options, trust_remote_code=config.trust_remote_code)
        except InputError as error:
            if in_data or config.images.processor:
                raise
            self.pictures_unread = f"{error} So the model is shown no pictures from tools or agents."

    def _check_own_template(self) -> None:
        """Raise InputError if the user's template is not valid Jinja, or leaves out what the user says."""
        import jinja2

        trial = [{"role": "user", "content": "A trial"}]
        try:
            self.tokenizer.apply_chat_template(trial, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"chat_template is not valid Jinja. Fix its line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # it may need other messages, and the data's first rows will show whether it gets them
            return
        with contextlib.suppress(TemplateError):
            if "A trial" not in self.apply_template(trial, add_generation_prompt=True):
                raise InputError(
                    "chat_template leaves out the user's message, so the model would never see a prompt. "
                    "Have it write the `content` of each of `messages`."
                )

    def task(self, rows: Rows, index: int) -> Task | None:
        """Return a row as a task, or None if it is too long and is to be skipped."""
        config = self._config
        columns = rows[index]
        prompt = self._with_system(columns[config.prompt_column])
        ids, pictures = self._prompt_ids(prompt, columns, rows.where(index))
        if len(ids) > self.limit:
            if config.long_prompts == "skip":
                return None
            if config.long_prompts == "error":
                raise InputError(
                    f"{rows.where(index)} has {len(ids)} tokens, over the limit of {self.limit}. "
                    'Raise max_prompt_tokens, or set long_prompts to "skip" or "truncate".'
                )
            had = len(pictures)
            ids, pictures = self._truncated(ids, pictures)
            if len(pictures) < had:
                self.first_cropped = self.first_cropped or rows.where(index)
            if not ids:
                return None
        columns.pop("prompt", None)
        tick()
        return Task(row=index, prompt=prompt, prompt_ids=np.array(ids, np.int32), columns=columns, pictures=pictures)

    @property
    def too_long(self) -> str:
        """The rows that `task` skips, in words."""
        return f"prompts over {self.limit} tokens"

    def picture_tokens(self, task: Task) -> list[int]:
        """Return how many tokens each of a task's pictures takes."""
        return [len(self.processor.extent(placed)) for placed in task.pictures] if self.processor else []

    def _truncated(self, ids: list[int], pictures: Pictures) -> tuple[list[int], Pictures]:
        """Cut a prompt to the limit by dropping its beginning, apart from a BOS token. A picture goes whole."""
        head = ids[:1] if ids[0] == self.tokenizer.bos_token_id and self.limit > 1 else []
        cut = len(ids) - self.limit + len(head)
        for placed in pictures:
            assert self.processor
            extent = self.processor.extent(placed)
            if extent.start < cut < extent.stop:
                cut = extent.stop
        if cut >= len(ids):
            return [], ()
        return head + ids[cut:], shifted(between(pictures, cut, len(ids)), len(head))

    def text(self, completion: Completion) -> str:
        """Return a completion without its end token or special tokens, cut before any stop string."""
        tick()
        text = self._decode_reply(completion.ids_without_eos, special_tokens=False)
        return cut_at_stop(text, self._config.sampling.stop)

    def read(self, task: Task, completion: Completion) -> Decoded:
        """Return a completion's text, and its thought and answer if it has a thought."""
        written = cut_at_stop(self._decode_reply(completion.ids_without_eos), self._config.sampling.stop)
        last = as_messages(task.prompt)[-1]
        if last["role"] == "assistant":
            split = self.thought_format.split(written, content.text_of(last.get("content")), prefilled=True)
        else:
            split = self.thought_format.split(written, self.decode(task.prompt_ids[-_LONGEST_OPENING:].tolist()))
        tick()
        table = self._table_for(completion.ids_without_eos)
        is_plain = table and not table.has_special(completion.ids_without_eos)
        return self.with_parts(written if is_plain else self.text(completion), split)

    def with_parts(self, text: str, split: thoughts.Split | None) -> Decoded:
        """Return a completion's text, which has no special tokens, with the parts that it was split into.

        Where the thought's markers are special tokens, nothing in that text would show where the thought ends. So the
        answer takes its place.
        """
        if split is None:
            return Decoded(text)
        parts = Parts(thought=self.plain(split.thought).strip(), answer=self.plain(split.answer).strip())
        return Decoded(
            parts.answer if self.thought_format.special else text, parts, self.plain(split.tagged, keep=_TAGS)
        )

    def plain(self, text: str, keep: Collection[str] = ()) -> str:
        """Return the text without special tokens, apart from those to keep."""
        return self.special_token.sub(lambda token: token[0] if token[0] in keep else "", text)

    def raw_text(self, task: Task, completion: Completion) -> str:
        """Return the last turn with its special tokens, after any tag with which the template opened its thoughts."""
        tick()
        last_turn_length = completion.turns[-1] if completion.turns else 0
        start = len(completion.ids) - last_turn_length
        before = np.concatenate([task.prompt_ids, completion.ids[:start]])[-_LONGEST_OPENING:]
        opening = OPENED_THOUGHT.search(self.decode(before.tolist()))
        text = cut_at_stop(self._decode_reply(completion.ids_without_eos[start:]), self._config.sampling.stop)
        return opening[0] + text if opening else text

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # half a surrogate pair is not text
        return list(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def encode_with(
        self, text: str, pictures: Sequence[Picture], *, add_special_tokens: bool = False
    ) -> tuple[list[int], Pictures]:
        """Tokenize a text that has a placeholder for each picture, and say where they lie. Raises ValueError."""
        if not pictures:
            return self.encode(text, add_special_tokens=add_special_tokens), ()
        assert self.processor
        text = text.encode(errors="replace").decode()
        return self.processor.encode(text, pictures, add_special_tokens=add_special_tokens)

    def skipping(self, example: str) -> str:
        """Return the warning that long prompts are left out. `example` says where one is."""
        return (
            f"Skipping {self.too_long}, such as {example}. "
            'Raise max_prompt_tokens, or set long_prompts = "truncate", to use them.'
        )

    def end_texts(self) -> list[str]:
        """Return the text of each token that ends a reply."""
        return [text for token in sorted(self.eos_ids) if (text := self.decode([token]))]

    def decode(self, ids: list[int], *, special_tokens: bool = True) -> str:
        skip = not special_tokens
        return str(self.tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False))

    def _decode_reply(self, ids: Ids, *, special_tokens: bool = True) -> str:
        if table := self._table_for(ids):
            return table.decode(ids, special_tokens=special_tokens)
        return self.decode(ids.tolist(), special_tokens=special_tokens)

    def _table_for(self, ids: Ids) -> ByteTable | None:
        return self._byte_table if len(ids) >= _LONG_REPLY else None

    @functools.cached_property
    def _byte_table(self) -> ByteTable | None:
        return ByteTable.of(self.tokenizer)

    def apply_template(self, messages: list[Message], **options: Any) -> str:
        """Return the messages as text. `options` win over `chat_template_args`. Raises TemplateError."""
        count = len(content.pictures_in(messages))
        if not count:
            return self._apply_template(messages, options)
        assert self.processor
        # Some templates take image parts only from the user, or from nobody. They are given the marker as text.
        marker = self.processor.marker
        as_text = content.as_text(messages, marker)
        from_user = [own if own["role"] == "user" else text for own, text in zip(messages, as_text, strict=True)]
        for shaped in (messages, from_user):
            with contextlib.suppress(TemplateError):
                text = self._apply_template(shaped, options)
                if text.count(self.processor.placeholder) == count:
                    return text
        return self._apply_template(as_text, options)

    def _apply_template(self, messages: list[Message], options: dict[str, Any]) -> str:
        messages = [self._for_template(message) for message in messages]
        options = self._config.chat_template_args | options
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:
            raise TemplateError(summarize(error)) from None

    def _for_template(self, message: Message) -> Message:
        given = message.get("content")
        if isinstance(given, list):
            return message | {"content": [{"type": "image"} if part["type"] == "image" else part for part in given]}
        return message | {"content": [{"type": "text", "text": given or ""}]} if self._wants_parts else message

    def messages(self, prompt: Prompt) -> list[Message]:
        """Return a prompt as chat messages, with `system_prompt` first unless it has a system message."""
        return as_messages(self._with_system(as_messages(prompt)))

    def unread_arguments(self, *, any_messages: bool) -> list[str]:
        """Return a warning for `chat_template`, and for each of `chat_template_args`, if it has no effect."""
        given = self._config.chat_template_args
        templates = self.tokenizer.chat_template
        if not (templates and (any_messages or self.text_is_chat or self._config.multi_turn)):
            return [
                f"{name} has no effect, since text prompts get no chat template. Set chat = true."
                for name in ("chat_template", "chat_template_args")
                if getattr(self._config, name)
            ]
        if not given:
            return []
        return tokenizer_files.unread_template_arguments(self.tokenizer, given)

    def _with_system(self, prompt: Prompt) -> Prompt:
        system = self._config.system_prompt
        if isinstance(prompt, list) and system and prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt]
        return prompt

    def _prompt_ids(self, prompt: Prompt, row: Mapping[str, Any], where: str) -> tuple[list[int], Pictures]:
        system = self._config.system_prompt
        shown = with_row_pictures(prompt, row)
        pictures = content.pictures_in(as_messages(shown))
        bare = True
        if isinstance(prompt, str) and not self.text_is_chat:
            # A prompt that begins with BOS has been through a template, so it has its special tokens.
            bos = self.tokenizer.bos_token or ""
            begin = bos if prompt.startswith(bos) else ""
            words = self._with_markers(prompt.removeprefix(begin), pictures)
            text = f"{begin}{system}\n\n{words}" if system else begin + words
            bare = bool(begin) or self._config.data_dialect == "tinyzero"
        else:
            text = self.render_prompt(self.messages(shown), where)
        try:
            ids, placed = self.encode_with(text, pictures, add_special_tokens=not bare)
        except ValueError as error:
            raise UnusablePromptError(f"{where} cannot be used: {error}.") from None
        if not ids:
            raise UnusablePromptError(f"{where}: the prompt has no tokens.")
        if max(ids) >= self.vocabulary:
            raise UnusablePromptError(
                f"{where} has token {max(ids)}, which the model lacks. Is `tokenizer` the right one?"
            )
        return ids, placed

    def _with_markers(self, text: str, pictures: list[Picture]) -> str:
        """Return a text prompt with the model's marker for each picture, unless it has the model's own already."""
        if not pictures or self.processor is None or self.processor.placeholder in text:
            return text
        return content.text_of(content.at_tags(text, pictures), self.processor.marker)

    def render_prompt(self, messages: list[Message], where: str) -> str:
        if not self.tokenizer.chat_template:
            raise UnusablePromptError(
                f"{where} is a chat prompt, but the tokenizer has no chat template. "
                "Use text prompts, an instruction-tuned model or a `tokenizer` that has one, or set `chat_template`."
            )
        prefilled = messages[-1]["role"] == "assistant"  # the model is to go on from these words
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        try:
            return self.apply_template(messages, **options | self._config.chat_template_args)
        except TemplateError as error:
            raise UnusablePromptError(f"{where}: the chat template refused this prompt ({error}).") from None

    @functools.cached_property
    def thought_format(self) -> thoughts.ThoughtFormat:
        return thoughts.format_of(self.tokenizer)

    @functools.cached_property
    def special_token(self) -> re.Pattern[str]:
        """Matches any special token."""
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        longest_first = sorted(special, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # "(?!)" never matches

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Whether the template loses content that is a plain string, as some of those made for pictures do."""

        def shows(content: object) -> bool:
            with contextlib.suppress(Exception):
                trial = [{"role": "user", "content": content}]
                return "A trial" in self.tokenizer.apply_chat_template(trial, tokenize=False)
            return False

        return not shows("A trial") and shows([{"type": "text", "text": "A trial"}])


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text before the first stop string, or all of it."""
    found = [text.index(stop) for stop in stops if stop in text]
    return text[: min(found)] if found else text
