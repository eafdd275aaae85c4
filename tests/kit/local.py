"""The real learner and the controller's half of an update, in the test's own process."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from headway import protocol
from headway.config import settings
from headway.controller.state import TrainingState
from headway.controller.step_learner import StepLearner
from headway.learner.client.feature_trials import FeatureTrials
from headway.learner.worker import LearnerWorker
from headway.model_ref import ModelRefs, locate
from headway.runtime.reporter import Reporter
from headway.types import Completion, DataCursor, Group, RolloutBatch, Score, StepMetadata, Task


class Local:
    """Stands where the controller's link to its learner does."""

    count, sharded = 1, False

    def __init__(self, model, prompt_tokens=16, pictures=False, **given):
        defaults = {"model": model, "data": ["x"], "rewards": ["length"], "dtype": "float32", "device": "cpu"}
        self.config = config = settings.load(None, defaults | given)
        source = locate(model, "model")
        critic = locate(config.critic.model, "critic") if config.critic and config.critic.model else None
        sources = ModelRefs(policy=source, tokenizer=source.with_tokenizer, critic=critic)
        self.host, self.requests = LearnerWorker(), []
        load = protocol.Load(
            config=config, sources=sources, prompt_tokens=prompt_tokens, search_path=[], pictures=pictures
        )
        self.warnings = []
        trials = FeatureTrials(Reporter(None, lambda notice: self.warnings.append(notice.text)), seconds=1)
        self.verdicts = {found.feature: found for found in at_once(trials.run([self.answer(load)], self.ask))}
        self.loaded = self.answer(protocol.Prepare())
        self.limits, self.learner = self.loaded.limits, self.host._learner
        self.state = TrainingState(kl_coef=config.kl.coef)

    def answer(self, request):
        self.requests.append(request)
        answer = self.host.answer(request)
        assert not isinstance(answer, protocol.Refusal), answer.stack
        return answer

    async def ask(self, build, what):
        return [self.answer(build())]

    async def ask_each(self, build, what):
        return {0: self.answer(build()[0])}

    @property
    def features(self):
        """Those that are on."""
        return {name for name, verdict in self.verdicts.items() if verdict.on}

    def limit(self, **limits):
        self.limits = replace(self.limits, **limits)
        return self

    @torch.no_grad()
    def perturb(self, size=0.05):
        """Move away from the start, where a LoRA is 0 and half of its gradient with it."""
        generator = torch.Generator().manual_seed(1)
        for parameter in self.learner.parameters.values():
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)
        return self

    def sample(self, prompts, count=4, eos=(0,), greedy=False, **sampling):
        """Return each prompt's completions."""
        sampling = self.config.sampling.model_copy(update={"max_new_tokens": 12} | sampling)
        bounds = {"max_new_tokens": sampling.max_new_tokens, "stop": sampling.stop}
        generations = [
            protocol.GenerationRequest(prompt_ids=np.array(p, np.int32), seed=hash((*p, n)) % 2**63, **bounds)
            for p in prompts
            for n in range(count)
        ]
        options = {"sampling": sampling, "eos_ids": frozenset(eos), "limits": self.limits, "greedy": greedy}
        completions = self.answer(protocol.Sample(generations=generations, **options))
        return [completions[start : start + count] for start in range(0, len(completions), count)]

    def teach(self, groups, lr=0.0, keep=True):
        """Learn from one round. Return its metrics and, with `keep`, the gradient that the last update would apply."""
        plan = StepMetadata(
            step=self.state.step + 1, lr=lr, critic_lr=lr, max_new_tokens=12, position=DataCursor(), metrics={}
        )
        optimizer, gradient = self.learner._optimizer, {}
        step = optimizer.step

        def spy(*rates):
            parameters = self.learner.parameters.items() if keep else ()
            gradient.update({n: p.grad / optimizer.loss_scale for n, p in parameters if p.grad is not None})
            return step(*rates)

        optimizer.step = spy
        learning = StepLearner(self.config, self, None).learn(RolloutBatch(plan, groups), self.state)
        self.state, metrics = asyncio.run(learning)
        del optimizer.step
        return metrics, gradient

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.learner.parameters.items()}

    @property
    def items(self):
        """What the last update was given."""
        update = next(request for request in reversed(self.requests) if isinstance(request, protocol.Update))
        return [item for batch in update.batches for item in batch]


def at_once(coroutine):
    """Run a coroutine that never waits, with no event loop: the learner starts one of its own for gcc."""
    with pytest.raises(StopIteration) as ended:
        coroutine.send(None)
    return ended.value.value


def reply(ids, sampled=None, finish="eos"):
    sampled = np.ones(len(ids), np.bool_) if sampled is None else np.array(sampled, np.bool_)
    logprobs = np.where(sampled, -6.0, 0.0).astype(np.float32)
    return Completion(ids=np.array(ids, np.int32), sampled=sampled, logprobs=logprobs, finish=finish)


def group(prompt, replies, rewards):
    task = Task(row=0, prompt="x", prompt_ids=np.array(prompt, np.int32), columns={})
    scores = [Score(total=reward, failure="failed" if reward is None else None) for reward in rewards]
    return Group(task=task, completions=replies, texts=[""] * len(replies), scores=scores, version=0)


def uneven_groups(seed=0):
    """Prompts and replies of very different lengths, which expose a mean of means. One reply is empty."""
    random = np.random.default_rng(seed)

    def tokens(count):
        return random.integers(3, 250, count)

    return [
        group(tokens(prompt), [reply(tokens(n)) for n in lengths], random.random(len(lengths)).tolist())
        for prompt, lengths in ((17, (1, 12, 5, 7)), (2, (9, 0, 3, 2)), (9, (4, 4, 11, 1)))
    ]


def assert_same_gradient(a, b, tolerance=2e-4):
    assert a.keys() == b.keys()
    a, b = (torch.cat([gradient[name].flatten().cpu() for name in sorted(gradient)]) for gradient in (a, b))
    assert b.norm() > 1e-4  # two zero gradients would prove nothing
    assert (a - b).norm() / b.norm() < tolerance
