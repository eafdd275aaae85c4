"""Sample completions with vLLM. Weights reach it as files, so it shares no collective with the learners."""

from __future__ import annotations

import asyncio
import functools
import secrets
import shutil
import zlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from headway.config.tables import Sampling
from headway.controller.inputs import Inputs
from headway.controller.samplers.backend import RequestQueue
from headway.controller.update import run_models
from headway.data.loader import seed_of
from headway.errors import InputError
from headway.inference.vllm import support
from headway.inference.vllm.client import PictureInputs, Weights
from headway.inference.vllm.pieces import continued
from headway.inference.vllm.replicas import Replicas
from headway.inference.vllm.server import Starter
from headway.learner.client import placing
from headway.learner.client.client import LearnerClient
from headway.picture import Picture, shifted
from headway.protocol import USABLE, GenerationRequest, MemoryPlan, PublishWeights
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import Slots, follow, in_background, offload
from headway.types import Completion, DataCursor, TrainingSample, VersionSpan
from headway.utils import machine

_PROBE_TOKENS = 32
_ENCODED_PICTURES = 64  # kept as data URLs, since a group's requests come one after another
_LEAST_SHARE = 0.05  # of a GPU's memory


def check_support(inputs: Inputs, reporter: Reporter) -> None:
    """Raise InputError for what vLLM cannot do, and warn of what it does differently."""
    config = inputs.config
    support.refuse_unsupported(config, inputs.sources.policy, on_gpus=bool(machine.gpus()))
    for warning in support.warnings_for(config):
        reporter.warn_once(warning, warning)


class VllmSampler:
    """An InferenceBackend that samples from vLLM servers. Entering it starts them, or connects to the user's own."""

    in_learners = False
    _replicas: Replicas
    _slots: Slots

    def __init__(self, learner: LearnerClient, inputs: Inputs, reporter: Reporter, *, restarted: bool) -> None:
        config = inputs.config
        self._config = config
        self._learner = learner
        self._inputs = inputs
        self._reporter = reporter
        self._restarted = restarted
        self._eos_ids = inputs.renderer.eos_ids
        self._folder = config.out / "sampler"
        self._lora_rank = inputs.sources.policy.rank or config.lora.rank
        # The learner and the servers both compute log-probs of these tokens, to show that they hold the same weights.
        drawn, _ = inputs.loader.draw(DataCursor(), 1)
        _, first_task = drawn[0]
        after_pictures = first_task.pictures[-1].stop if first_task.pictures else 0
        text = first_task.prompt_ids[after_pictures:]
        if not len(text):
            text = np.array(inputs.renderer.encode("A probe."), np.int32)
        self._probe = np.resize(text[-_PROBE_TOKENS:], _PROBE_TOKENS)
        self._data_url = functools.lru_cache(_ENCODED_PICTURES)(self._encode)
        self._newest: Weights | None = None
        self._in_use: Weights | None = None
        self._pieces: set[asyncio.Task[Completion]] = set()  # the requests that the servers have
        self._switch: asyncio.Task[None] | None = None  # to newer weights, while that is under way

    async def __aenter__(self) -> Self:
        check_support(self._inputs, self._reporter)
        starter = None if self._config.sampler.urls else await self._starter()
        longest = self._inputs.prompt_tokens + self._config.sampling.max_new_tokens
        self._replicas = Replicas(self._config, starter, self._reporter, longest)
        self._slots = Slots(self._config.sampler.concurrency * len(self._replicas))
        try:
            await self._replicas.start(patiently=self._restarted)
        except BaseException:
            await self._replicas.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._replicas.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def publish(self, version: int) -> None:
        """Have the learners write their weights for the servers, and note the log-probs that those should give."""
        last = self._newest
        if last and last.version == version:
            return
        family = f"headway-{zlib.crc32(bytes(self._config.out)):08x}-"
        name = f"{family}{version}-{secrets.token_hex(4)}"
        folder = self._folder / name
        ids = self._probe[1:]
        probe = TrainingSample(group=0, prompt_ids=self._probe[:1], ids=ids, loss_mask=np.ones(len(ids), np.bool_))
        outputs = await run_models(self._learner, [probe], "the log-probs of a probe", temperature=1.0)
        await self._learner.ask(lambda: PublishWeights(folder), f"version {version} for vLLM")
        self._newest = Weights(
            version=version,
            name=name,
            family=family,
            folder=folder,
            adapter=bool(self._lora_rank),
            probe=self._probe.tolist(),
            expected=outputs[probe]["old_logprobs"],
            earlier=[*last.earlier[:1], last.expected] if last else [],
        )
        await offload(self._prune, what="the removal of old weights", seconds=self._config.deadlines.stall)

    async def begin(self) -> int:
        weights = self._newest
        assert weights
        if weights is self._in_use:
            await self._replicas.use(weights)  # they may be asleep
            return weights.version
        self._switch = in_background(self._switch_to(weights))
        try:
            await follow(self._switch, what=f"version {weights.version}", whom="vLLM")
        finally:
            self._switch = None
        return weights.version

    async def rest(self) -> None:
        await self._replicas.rest()

    def queue(self, *, greedy: bool = False, sampling: Sampling | None = None, one_batch: bool = False) -> RequestQueue:
        return _Requests(functools.partial(self._complete, greedy, sampling or self._config.sampling))

    async def _switch_to(self, weights: Weights) -> None:
        """Let each reply under way reach its next event, and then load the weights.

        Cutting them at once would lose the tokens not yet sent. Only long replies have such tokens, so those alone
        would get a second chance to end early.
        """
        if self._pieces:
            await follow(asyncio.wait(self._pieces), what="a pause in the replies", whom="vLLM")
        self._in_use = weights
        await self._replicas.use(weights)

    async def _starter(self) -> Starter:
        """Return what starts the servers. One that shares a GPU gets all that the learner leaves free meanwhile."""
        config = self._config
        learner = self._learner
        load = self._inputs.load
        gpus = placing.vllm_gpus(config)

        async def plan() -> MemoryPlan:
            shards = learner.count if await learner.must_shard(load) else 1
            return await learner.plan(load, shards)

        memory_share = None
        if gpus[0] and config.sampler.shares_gpus:
            memory_plan = await learner.run_with_restarts(None, plan)
            device = memory_plan.devices[0]
            resident_share = sum(device.resident.values()) / device.capacity
            memory_share = USABLE * (1 - resident_share)
            if memory_share < _LEAST_SHARE:
                raise InputError(
                    "The learner's weights and optimizer state leave no room for vLLM on the same GPU. "
                    'Give it GPUs of its own in sampler.gpus, or use sampler = "builtin".'
                )
        renderer = self._inputs.renderer
        return Starter(
            config,
            self._inputs.sources,
            self._lora_rank,
            gpus,
            memory_share=memory_share,
            context=renderer.context,
            pictures=bool(renderer.processor),
        )

    async def _complete(self, greedy: bool, sampling: Sampling, request: GenerationRequest) -> Completion:
        """Sample one completion, in as many pieces as there are versions of the weights meanwhile."""
        async with self._slots.held():
            while True:
                while self._switch and not self._switch.done():
                    await follow(asyncio.wait([self._switch]), what="newer weights", whom="vLLM")
                assert self._in_use
                version = self._in_use.version
                piece = in_background(self._next_piece(greedy, sampling, request))
                self._pieces.add(piece)
                piece.add_done_callback(self._pieces.discard)
                completion = await follow(piece, what="a reply", whom="vLLM")
                completion = replace(completion, versions=(VersionSpan(0, version),))
                if request.begun:
                    completion = continued(request.begun, completion, request.stop, self._inputs.renderer.decode)
                if completion.finish != "length" or len(completion.ids) >= request.max_new_tokens:
                    return completion
                request = replace(request, begun=completion)

    async def _next_piece(self, greedy: bool, sampling: Sampling, request: GenerationRequest) -> Completion:
        """Sample until the reply ends or the weights are to change.

        Every setting is sent, or it would come from the model's generation config.
        """
        begun = request.begun.ids.tolist() if request.begun else []
        request = replace(request, earlier=[*request.earlier, *begun])
        body = {
            "prompt": [*request.prompt_ids.tolist(), *request.earlier],
            "max_tokens": request.max_new_tokens - len(begun),
            "seed": (seed_of(request.seed, len(begun)) if begun else request.seed) % 2**63,
            "stop": request.stop,
            "stop_token_ids": sorted(self._eos_ids),
            "skip_special_tokens": False,
            "temperature": 0.0 if greedy else sampling.temperature,
            "min_p": 0.0,
            **sampling.model_dump(include={"top_p", "top_k", "repetition_penalty"}),
        }
        pictures = await self._picture_inputs(request)
        affinity = zlib.crc32(request.prompt_key)
        return await self._replicas.complete(body, affinity, self._eos_ids, pictures, lambda: bool(self._switch))

    async def _picture_inputs(self, request: GenerationRequest) -> PictureInputs | None:
        placed = request.prompt_pictures + shifted(request.earlier_pictures, len(request.prompt_ids))
        if not placed:
            return None

        processor = self._inputs.renderer.processor
        assert processor
        parts = []
        for picture, _, _ in placed:
            url = await follow(asyncio.shield(self._data_url(picture)), what="a picture", whom="Pillow")
            parts.append({"type": "image_url", "url": url})
        return PictureInputs(processor.collapsed([*request.prompt_ids.tolist(), *request.earlier], placed), parts)

    def _encode(self, picture: Picture) -> asyncio.Future[str]:
        """Begin to encode a picture. All the requests that have it await the one result."""
        seconds = self._config.deadlines.stall
        return asyncio.ensure_future(offload(picture.data_url, what="a data URL", whom="Pillow", seconds=seconds))

    def _prune(self) -> None:
        """Remove all published weights except the newest and those in use."""
        for folder in self._folder.iterdir():
            # This runs in a thread, so look at what is in use afresh for each folder.
            needed = [weights.folder for weights in (self._newest, self._in_use) if weights]
            if folder not in needed:
                shutil.rmtree(folder, ignore_errors=True)


class _Requests:
    """A RequestQueue whose requests go to the servers at once, and go on while the learners do other things."""

    def __init__(self, complete: Callable[[GenerationRequest], Coroutine[Any, Any, Completion]]) -> None:
        self._complete = complete
        self._tasks: set[asyncio.Future[Completion]] = set()

    @property
    def under_way(self) -> int:
        return len(self._tasks)

    def submit(self, requests: Sequence[GenerationRequest]) -> list[asyncio.Future[Completion]]:
        tasks: list[asyncio.Future[Completion]] = [in_background(self._complete(request)) for request in requests]
        self._tasks.update(tasks)
        for task in tasks:
            task.add_done_callback(self._tasks.discard)
        return tasks

    async def take(self, turn: GenerationRequest) -> Completion:
        return await follow(self.submit([turn])[0], what="a turn", whom="vLLM")

    def end(self, episode: int) -> None:
        """The servers keep nothing for an episode."""

    async def serve(self, until: asyncio.Future[Any], what: str) -> None:
        await follow(asyncio.wait([until]), what=what, whom="vLLM")

    async def suspend(self) -> None:
        """The learners are free already."""

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
