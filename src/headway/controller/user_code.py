"""Start and end all the processes that run the user's code: rewards, tools, environments and agents."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from headway.agents import worker_calls
from headway.agents.runner import EpisodeRunner
from headway.config.config import Config
from headway.model_ref import ModelRef
from headway.rewards.manager import RewardManager
from headway.rewards.pools import plan_pools
from headway.runtime.launch.launcher import Site
from headway.runtime.process.supervised import Launch
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import together
from headway.utils import machine
from headway.workers.calls import Setup, Signature
from headway.workers.outages import Outages
from headway.workers.pool import Pool
from headway.workers.run_code import RunCode
from headway.workers.signatures import FunctionSpec


class UserCode:
    """The rewards, and the runner of episodes if there are turns. They share one pinned version of the user's files."""

    def __init__(
        self, config: Config, reporter: Reporter, site: Callable[[], Site], device: str, *, restarted: bool
    ) -> None:
        """`site` says where the next process goes, unless it is tied to a device or a port on this machine.

        `device` is that of a reward model which names none. After a restart, a server that is down is waited for.
        """
        self._config = config
        self._reporter = reporter
        self._site = site
        self._device = device
        self._restarted = restarted
        self.code = RunCode(reporter, config.deadlines.stall)
        self.outages = Outages(config.deadlines, reporter)
        self.rewards = RewardManager(config, reporter, self.outages)
        self.episodes: EpisodeRunner | None = None

    async def start(self, search_path: list[str], reward_models: Mapping[str, ModelRef], tokenizer: ModelRef) -> None:
        """Import every function, load every reward model and try every server. Raises InputError."""
        config = self._config
        memory_gb = config.user_code.memory_gb
        launch = Launch(
            role="user-code",
            module="headway.workers.worker",
            patience=config.patience,
            folder=self._reporter.folder,
            memory_limit=memory_gb * 2**30 if memory_gb else machine.memory_bytes() / 4,
        )
        environments = {worker_calls.environment_key(name): FunctionSpec(x) for name, x in config.factories.items()}
        pools: dict[str, Pool] = {}
        for plan in plan_pools(
            config, launch, self._site, models=reward_models, tokenizer=tokenizer, device=self._device
        ):
            setup = Setup(plan.functions, search_path, self.code.began, environments)
            pool = Pool(plan.launch, setup, plan.size, self._reporter, plan.site, user_files=self.code.files)
            pools |= dict.fromkeys(plan.functions, pool)
        scoring = await self.rewards.start(pools, patiently=self._restarted)

        playing: Mapping[str, Signature] = {}
        if config.multi_turn:
            self.episodes = EpisodeRunner(config, launch, self._reporter, self._site, self.outages)
            snapshots = any(runner.requests.wants_environments for runner in self.rewards.runners)
            playing = await self.episodes.start(search_path, self.code, patiently=self._restarted, snapshots=snapshots)
        await self.code.identify(config.rewards, scoring, playing)

    async def close(self) -> None:
        await together(part.close() for part in (self.rewards, self.episodes) if part)
