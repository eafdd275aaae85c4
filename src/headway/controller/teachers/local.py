"""A teacher that headway loads, in a process of its own that is watched and replaced as a learner is."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from headway import protocol
from headway.config.tables import Memory
from headway.controller.inputs import Inputs
from headway.controller.update import run_models
from headway.data import tokenizer_files
from headway.errors import InputError
from headway.events import Job
from headway.learner.client import placing
from headway.learner.client.client import LearnerClient
from headway.model_ref import ModelRefs
from headway.runtime.launch.launcher import LocalLauncher
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import Slots, offload
from headway.types import Floats, TrainingSample

_MICRO_BATCH_TOKENS = 2048  # few, since it may share a device with a learner, whose plan counts only its weights


class LocalTeacher:
    """A TeacherBackend on the learner's own code, with no optimizer and no sampler."""

    _vocabulary: int
    _unanswered = False  # whether a request was abandoned, as when a lost learner cancels the groups under way

    def __init__(self, inputs: Inputs, job: Job, reporter: Reporter) -> None:
        config = inputs.config
        assert inputs.sources.teacher and config.teacher
        self._inputs = inputs
        self._model = inputs.sources.teacher
        own = config.with_one_learner().model_copy(
            update={
                "device": config.teacher.device or placing.first_device(config),
                "quantize": None,
                "memory": Memory(micro_batch_tokens=_MICRO_BATCH_TOKENS, merge=False),
            }
        )
        self._load = protocol.Load(
            config=own,
            sources=ModelRefs(policy=self._model, tokenizer=inputs.sources.tokenizer),
            prompt_tokens=inputs.prompt_tokens,
            search_path=[],
            purpose="teach",
        )
        self._client = LearnerClient(job, own, LocalLauncher(1), reporter, role="teacher")
        self._turn = Slots(1)

    async def open(self) -> None:
        self._client.start()
        seconds = self._inputs.config.deadlines.startup
        await offload(self._check, what="the teacher's tokenizer", whom="the hub or the disk", seconds=seconds)
        await self._client.run_with_restarts(self._load, self._client.wait_until_started)

    async def logprobs(self, sequences: list[TrainingSample], what: str) -> list[Floats]:
        # An embedding may be padded past the tokenizer's last id, and the policy's further than the teacher's.
        readable = [replace(sequence, ids=np.minimum(sequence.ids, self._vocabulary - 1)) for sequence in sequences]
        temperature = self._inputs.config.sampling.temperature
        async with self._turn.held():
            if self._unanswered:  # its answer would be taken for this one's
                self._client.start()
            self._unanswered = True
            outputs = await self._client.run_with_restarts(
                self._load, lambda: run_models(self._client, readable, what, temperature=temperature)
            )
            self._unanswered = False
            self._client.progressed()
        return [outputs[sequence]["old_logprobs"] for sequence in readable]

    async def close(self) -> None:
        await self._client.close()

    def _check(self) -> None:
        config, renderer = self._inputs.config, self._inputs.renderer
        name = self._model.name
        tokenizer = tokenizer_files.load("AutoTokenizer", self._model.with_tokenizer, config)
        shape = tokenizer_files.load("AutoConfig", self._model.root, config).get_text_config()
        if not tokenizer_files.has_vocabulary(tokenizer):
            raise InputError(
                f"The teacher {name} has no tokenizer, so its vocabulary cannot be checked. Add its files."
            )
        self._vocabulary = getattr(shape, "vocab_size", None) or len(tokenizer)
        theirs = {token: number for token, number in tokenizer.get_vocab().items() if number < self._vocabulary}
        ours = {
            token: number for token, number in renderer.tokenizer.get_vocab().items() if number < renderer.vocabulary
        }
        if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
            example = min(differing, key=ours.__getitem__)
            raise InputError(
                f"The teacher {name} has another vocabulary than the policy, whose tokens it must read: "
                f"{len(differing):,} of {len(ours):,} differ, such as {example!r}. "
                "Choose a teacher of the same family, or have it write replies for `sft`."
            )
        context = getattr(shape, "max_position_embeddings", None) or renderer.context
        if context < (needed := self._inputs.longest_episode):
            raise InputError(
                f"The teacher {name} reads at most {context} tokens, and a prompt with its reply may have {needed}. "
                "Lower max_prompt_tokens (with turns, episodes.max_tokens)."
            )
