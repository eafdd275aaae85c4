"""Find and check everything that a command needs, cheapest first, before any model loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from headway.core import protocol
from headway.core.config import Config
from headway.core.orders import Order
from headway.core.sources import Source, Sources, locate
from headway.core.types import Position, Task
from headway.rollout.agents.chat import Chat
from headway.rollout.data import Rows
from headway.rollout.feed import Feed
from headway.rollout.prompts import Prompter
from headway.rollout.scoring import Scorer
from headway.runtime.waiting import offload

T = TypeVar("T")

_SURVEYED = 64  # prompts tokenized up front, to try the template and size up memory


@dataclass(frozen=True, slots=True, kw_only=True)
class Inputs:
    order: Order
    sources: Sources
    reward_models: Mapping[str, Source]
    prompter: Prompter
    chat: Chat | None  # for episodes with turns
    feed: Feed
    held_out: list[Task]
    held_out_feed: Feed | None
    prompt_tokens: int  # the longest of those surveyed

    @property
    def config(self) -> Config:
        return self.order.config

    @property
    def steps(self) -> int:
        config = self.config
        return config.steps or math.ceil((config.epochs or 1) * len(self.feed.rows) / config.prompts_per_step)

    @property
    def load(self) -> protocol.Load:
        return load_for(self.order, self.sources, self.reward_models, self.prompt_tokens)


def load_for(order: Order, sources: Sources, reward_models: Mapping[str, Source], prompt_tokens: int) -> protocol.Load:
    config = order.config
    beside = [] if config.cluster.ray else [reward for reward in config.rewards if reward.model in reward_models]
    return protocol.Load(
        config=config,
        sources=sources,
        prompt_tokens=prompt_tokens,
        search_path=order.search_path,
        reward_models=tuple((reward_models[str(reward.model)], reward.device or "auto") for reward in beside),
    )


async def gather(order: Order, scorer: Scorer, pinned: Mapping[str, str]) -> Inputs:
    """Return the checked inputs, with the scorer started. Raises InputError."""
    config = order.config

    async def slowly(work: Callable[[], T], what: str, whom: str) -> T:
        return await offload(work, what=what, whom=whom, seconds=config.deadlines.startup)

    def read() -> tuple[Rows, Rows | None]:
        rows, settings = Rows(config.data, config.prompt_column, "data", config.data_dialect), config.eval
        if settings and settings.share:
            return rows.split(settings.share)
        return rows, Rows(settings.data, config.prompt_column, "eval.data", config.data_dialect) if settings else None

    def survey() -> Inputs:
        prompter = Prompter(config, sources)
        feed, held_out_feed = Feed(rows, prompter, config), held_out and Feed(held_out, prompter, config)
        for row in range(len(rows) if config.long_prompts == "error" else 0):
            feed.task(row)
        drawn, _ = feed.draw(Position(), min(_SURVEYED, len(rows)))
        return Inputs(
            order=order,
            sources=sources,
            reward_models=reward_models,
            prompter=prompter,
            chat=Chat(prompter, config) if config.multi_turn else None,
            feed=feed,
            held_out=held_out_feed.first(config.eval.limit) if held_out_feed and config.eval else [],
            held_out_feed=held_out_feed or None,
            prompt_tokens=max(len(task.prompt_ids) for _, task in drawn),
        )

    rows, held_out = await slowly(read, "the data", "the disk")
    sources = await find_sources(config, pinned)
    reward_models = await find_reward_models(config, pinned)
    await scorer.start(order.search_path, reward_models, sources.tokenizer)
    for checked in filter(None, (rows, held_out)):
        scorer.check(checked)
    return await slowly(survey, "the tokenizer", "the hub or the disk")


async def find_sources(config: Config, pinned: Mapping[str, str]) -> Sources:
    def find() -> Sources:
        policy = locate(config.model, "model", pinned)
        tokenizer = locate(config.tokenizer, "tokenizer", pinned) if config.tokenizer else policy.with_tokenizer
        critic = locate(config.critic.model, "critic.model", pinned) if config.critic and config.critic.model else None
        return Sources(policy=policy, tokenizer=tokenizer, critic=critic)

    return await offload(find, what="the model's config", whom="the hub or the disk", seconds=config.deadlines.startup)


async def find_reward_models(config: Config, pinned: Mapping[str, str]) -> dict[str, Source]:
    def find() -> dict[str, Source]:
        names = {name for reward in config.rewards for name in (reward.model, reward.tokenizer) if name}
        return {name: locate(name, "a reward model", pinned) for name in names}

    what, seconds = "the reward models' configs", config.deadlines.startup
    return await offload(find, what=what, whom="the hub or the disk", seconds=seconds)
