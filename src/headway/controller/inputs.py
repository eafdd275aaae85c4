"""Find and check everything that a command needs, cheapest first, before any model loads."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from headway import protocol
from headway.agents.chat import Chat
from headway.agents.demonstrations import DemonstrationRenderer, longest_sequence
from headway.config.command import Command
from headway.config.config import Config
from headway.config.streams import Stream
from headway.controller import torch_ban
from headway.controller.commands.context import Context
from headway.controller.data_edits import DataRecord
from headway.controller.held_out import HeldOut
from headway.controller.reading import read_data
from headway.controller.user_code import UserCode
from headway.data.loader import PromptLoader
from headway.data.renderer import Renderer
from headway.model_ref import ModelRef, ModelRefs, locate
from headway.runtime.waiting import offload
from headway.store import prompting
from headway.store.folder import RunFolder
from headway.types import DataCursor

T = TypeVar("T")

_SURVEYED = 64  # prompts tokenized up front, to try the template and size up memory


@dataclass(frozen=True, slots=True, kw_only=True)
class Inputs:
    """The models, data and tokenizer of a command, found and checked by `gather`."""

    command: Command
    sources: ModelRefs
    reward_models: Mapping[str, ModelRef]
    renderer: Renderer
    chat: Chat | None  # for episodes with turns
    loader: PromptLoader
    data: DataRecord
    held_out: HeldOut
    prompt_tokens: int  # the longest of those surveyed
    picture_tokens: Sequence[int] = ()  # of each picture in those
    pictures: bool = False  # whether the model may be shown any, in a step that is replayed too
    prompted_otherwise: Sequence[str] = ()  # if the model is a run: the settings of its prompts that were different
    user_files: Mapping[str, bytes]  # the user's source files, as the run began with them

    @property
    def config(self) -> Config:
        return self.command.config

    @property
    def steps(self) -> int:
        """The number of steps to train for: `steps`, or else as many as the epochs take."""
        config = self.config
        return config.steps or math.ceil((config.epochs or 1) * len(self.loader.rows) / config.prompts_per_step)

    def epoch_after(self, steps: int) -> float:
        """Return `trainer_state.epoch`. A stream has no length, so as in transformers the whole run is one epoch."""
        if isinstance(self.config.data, Stream):
            return steps / self.steps
        return steps * self.config.prompts_per_step / len(self.loader.rows)

    @property
    def longest_episode(self) -> int:
        """The most tokens that a prompt and its completion may come to."""
        return self.chat.limit if self.chat else self.renderer.limit + self.config.sampling.max_new_tokens

    @property
    def load(self) -> protocol.Load:
        """The request that loads these models into a learner."""
        load = load_for(self.command, self.sources, self.reward_models, self.prompt_tokens)
        return replace(load, user_files=self.user_files, pictures=self.pictures)


def load_for(
    command: Command, sources: ModelRefs, reward_models: Mapping[str, ModelRef], prompt_tokens: int
) -> protocol.Load:
    """Return the request that loads the models, with the reward models that may take memory on the same machine."""
    config = command.config
    beside = [] if config.cluster.ray else [reward for reward in config.rewards if reward.model in reward_models]
    return protocol.Load(
        config=config,
        sources=sources,
        prompt_tokens=prompt_tokens,
        search_path=command.search_path,
        pictures=bool(command.record.get("pictures")),
        reward_models=tuple((reward_models[str(reward.model)], reward.device or "auto") for reward in beside),
    )


async def gather(
    context: Context, pinned: Mapping[str, str], earlier: Mapping[str, Any] | None = None, *, parent: Path | None = None
) -> Inputs:
    """Return the checked inputs, with the user's code started. Raises InputError.

    `earlier` is the run's run.json, or for a new fork that of its `parent`.
    """
    command, user_code, reporter, streams = context.command, context.user_code, context.reporter, context.streams
    config = command.config

    async def in_thread(work: Callable[[], T], what: str, whom: str) -> T:
        return await offload(work, what=what, whom=whom, seconds=config.deadlines.startup)

    def survey() -> Inputs:
        with_pictures = next(filter(None, (each.first_with_pictures for each in every)), None)
        if with_pictures or config.multi_turn:
            torch_ban.lift_for_pictures(sources.policy.root)
        renderer = _renderer(config, sources, with_pictures, user_code)
        if renderer.pictures_unread:
            warnings.append(renderer.pictures_unread)
        if not renderer.processor:
            idle = config.images.model_dump(exclude_defaults=True)
            warnings.extend(f"images.{name} has no effect, since the model is shown no pictures." for name in idle)
        seed = config.seed if config.shuffle else None
        loader = streams.loader(rows, renderer) or PromptLoader(rows, renderer, seed, data.layout)
        if config.long_prompts == "error":
            _tokenize_all(loader, renderer, config)
        # A template that refuses one of the first rows is likely to refuse many, so a new run does not begin.
        drawn, _ = loader.draw(DataCursor(), min(_SURVEYED, len(rows)), strict=bool(parent or not earlier))
        any_messages = any(each.store.summary.has_messages for each in every)
        warnings.extend(renderer.unread_arguments(any_messages=any_messages))
        return Inputs(
            command=command,
            sources=sources,
            reward_models=reward_models,
            renderer=renderer,
            chat=Chat(renderer, config.episodes) if config.multi_turn else None,
            loader=loader,
            data=data,
            held_out=HeldOut(config.eval, sets, renderer),
            prompt_tokens=max(longest_sequence(task) for _, task in drawn),
            picture_tokens=[tokens for _, task in drawn for tokens in renderer.picture_tokens(task)],
            pictures=bool(renderer.processor or (earlier and earlier.get("pictures"))),
            prompted_otherwise=_prompted_otherwise(config),
            user_files=user_code.code.files,
        )

    warnings: list[str] = []
    try:
        await streams.open(earlier, parent)
        read = functools.partial(
            read_data, command, earlier, warnings.append, streams.first_rows, forked=parent is not None
        )
        rows, sets, data = await in_thread(read, "the data", "the disk")
        every = [rows, *sets.values()]
        sources = await find_sources(config, pinned, with_teacher=command.name in ("train", "check"))
        reward_models = await find_reward_models(config, pinned)
        await user_code.start(command.search_path, reward_models, sources.tokenizer)
        for checked in every:
            user_code.rewards.check(checked)
        return await in_thread(survey, "the tokenizer", "the hub or the disk")
    finally:  # a guessed encoding may be what explains an error
        for warning in warnings:
            reporter.warn_once(warning, warning)


def _renderer(config: Config, sources: ModelRefs, with_pictures: str | None, user_code: UserCode) -> Renderer:
    if not config.algorithm.supervised:
        return Renderer(config, sources, with_pictures)
    episodes = user_code.episodes
    return DemonstrationRenderer(config, sources, with_pictures, episodes.tools_for if episodes else lambda _: [])


def _prompted_otherwise(config: Config) -> list[str]:
    model = Path(config.model)
    run = model.parent if model.name == "final" else model
    if not (run / "run.json").is_file():
        return []
    differing = prompting.differences(RunFolder(run), config)
    return [name for name in differing if name != "chat_template" or config.chat_template]  # final/ has the run's


def _tokenize_all(loader: PromptLoader, renderer: Renderer, config: Config) -> None:
    """Tokenize every row, unless the run has done so already with the same rows and settings. Raises InputError."""
    tokenizer = renderer.tokenizer
    store = loader.rows.store
    settings = [config.system_prompt, config.chat, config.chat_template_args, renderer.limit, loader.rows.digest]
    settings += [tokenizer.name_or_path, tokenizer.chat_template, config.images.processor]
    key = hashlib.sha256(repr(settings).encode()).hexdigest()
    marker = store.path.with_suffix(f".fits-{key[:16]}") if store.path else None
    if marker and marker.exists():
        return
    for row in range(len(loader.rows)):
        loader.task(row)
    if marker:
        marker.touch()


async def find_sources(config: Config, pinned: Mapping[str, str], *, with_teacher: bool = False) -> ModelRefs:
    """Locate the policy, its tokenizer, and any critic or teacher, at the pinned commits. Raises InputError."""

    def find() -> ModelRefs:
        policy = locate(config.model, "model", pinned)
        tokenizer = locate(config.tokenizer, "tokenizer", pinned) if config.tokenizer else policy.with_tokenizer
        critic = locate(config.critic.model, "critic.model", pinned) if config.critic and config.critic.model else None
        named = config.teacher.model if config.teacher and not config.teacher.url else None
        teacher = locate(named, "teacher.model", pinned) if named and with_teacher else None
        return ModelRefs(policy=policy, tokenizer=tokenizer, critic=critic, teacher=teacher)

    return await offload(find, what="the model's config", whom="the hub or the disk", seconds=config.deadlines.startup)


async def find_reward_models(config: Config, pinned: Mapping[str, str]) -> dict[str, ModelRef]:
    """Locate the reward models and their tokenizers, and return them by name. Raises InputError."""

    def find() -> dict[str, ModelRef]:
        names = {name for reward in config.rewards for name in (reward.model, reward.tokenizer) if name}
        return {name: locate(name, "a reward model", pinned) for name in names}

    return await offload(
        find, what="the reward models' configs", whom="the hub or the disk", seconds=config.deadlines.startup
    )
