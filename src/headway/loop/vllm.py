"""vLLM as the source of replies. Weights reach it as files, so it shares no collective with the learners."""

from __future__ import annotations

import functools
import secrets
import shutil
import zlib
from typing import Self, TypeVar

import numpy as np

from headway.core.protocol import Item, Publish, Query, Turn
from headway.core.types import Position, Reply
from headway.inference.vllm.client import Weights
from headway.inference.vllm.replicas import Replicas
from headway.inference.vllm.server import Starter
from headway.loop.inputs import Inputs
from headway.loop.learning import estimate
from headway.loop.link import LearnerLink
from headway.loop.sampling import Play
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import each, offload

T = TypeVar("T")

_PROBE_TOKENS = 32


class VllmSampler:
    def __init__(self, learner: LearnerLink, inputs: Inputs, reporter: Reporter, *, restarted: bool) -> None:
        config = self._config = inputs.config
        self._learner, self._eos_ids, self._restarted = learner, inputs.prompter.eos_ids, restarted
        self._folder, self._rank = config.out / "sampler", inputs.sources.policy.rank or config.lora.rank
        starter = None if config.sampler.urls else Starter(config, inputs.sources, config.out, self._rank)
        self._replicas = Replicas(config, starter, reporter)
        self._probe = np.resize(inputs.feed.draw(Position(), 1)[0][0][1].prompt_ids[-_PROBE_TOKENS:], _PROBE_TOKENS)
        self._newest: Weights | None = None
        self._in_use: Weights | None = None

    async def __aenter__(self) -> Self:
        await self._replicas.start(patiently=self._restarted)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._replicas.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def publish(self, version: int) -> None:
        if (last := self._newest) and last.version == version:
            return
        family = f"headway-{zlib.crc32(bytes(self._config.out)):08x}-"
        folder = self._folder / (name := f"{family}{version}-{secrets.token_hex(4)}")
        ids, wanted = self._probe[1:], {"old": True, "reference": False, "values": False}
        item = Item(group=0, prompt_ids=self._probe[:1], ids=ids, trained=ids >= 0, sampler_logprobs=np.zeros(len(ids)))
        expected = (await estimate(self._learner, [item], 1.0, wanted, "of a probe"))[item].old
        assert expected is not None
        await self._learner.ask(lambda: Publish(folder), f"version {version} for vLLM")
        self._newest = Weights(
            version=version,
            name=name,
            family=family,
            folder=folder,
            adapter=bool(self._rank),
            probe=self._probe.tolist(),
            expected=expected,
            earlier=[*last.earlier[:1], last.expected] if last else [],
        )
        await offload(self._prune, what="the removal of old weights", seconds=self._config.deadlines.stall)

    async def begin(self) -> int:
        weights = self._in_use = self._newest
        assert weights
        await self._replicas.use(weights)
        return weights.version

    async def rest(self) -> None:
        await self._replicas.rest()

    async def replies(self, queries: list[Query], what: str, *, greedy: bool) -> list[list[Reply]]:
        sampling, nothing = self._config.sampling, np.zeros(0, np.int32)
        turn = functools.partial(
            Turn, episode=0, earlier=nothing, max_new_tokens=sampling.max_new_tokens, stop=sampling.stop
        )
        turns = [turn(prompt_ids=query.prompt_ids, seed=seed) for query in queries for seed in query.seeds]
        at_once = self._config.sampler.concurrency * len(self._replicas)
        replies = iter(await each(turns, functools.partial(self._take, greedy), at_once=at_once))
        return [[next(replies) for _ in query.seeds] for query in queries]

    async def episodes(self, play: Play[T], what: str, *, greedy: bool) -> T:
        return await play(functools.partial(self._take, greedy), lambda episode: None)

    async def _take(self, greedy: bool, turn: Turn) -> Reply:
        """Every setting is sent, since one left out would come from the model's generation config."""
        sampling = self._config.sampling
        body = {
            "prompt": [*turn.prompt_ids.tolist(), *turn.earlier.tolist()],
            "max_tokens": turn.max_new_tokens,
            "seed": turn.seed % 2**63,
            "stop": turn.stop,
            "stop_token_ids": sorted(self._eos_ids),
            "skip_special_tokens": False,
            "temperature": 0.0 if greedy else sampling.temperature,
            "min_p": 0.0,
            **sampling.model_dump(include={"top_p", "top_k", "repetition_penalty"}),
        }
        return await self._replicas.complete(body, zlib.crc32(turn.prompt_ids.tobytes()), self._eos_ids)

    def _prune(self) -> None:
        for folder in self._folder.iterdir():
            if not any(weights and weights.folder == folder for weights in (self._newest, self._in_use)):
                shutil.rmtree(folder, ignore_errors=True)
