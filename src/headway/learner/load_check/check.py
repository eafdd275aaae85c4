"""The load check of one learner's models, a feature at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from headway.config.config import Config
from headway.distributed.fsdp import local
from headway.errors import InputError
from headway.learner.load_check import pictures, probes
from headway.learner.load_check.features import FEATURES, ArchitectureError, NotApplicableError, Subject
from headway.learner.load_check.reference import MismatchError, Reference
from headway.models import adapters, devices
from headway.models.anatomy import is_multimodal
from headway.models.attention import UnsupportedError
from headway.models.kernels.cuda.graphs import CaptureError
from headway.models.policy import PolicyModel
from headway.models.processor import Processor
from headway.models.vision import Vision
from headway.protocol import FeatureVerdict
from headway.utils.text import summarize

_ADAPTER_NOISE = 0.08  # moves a typical layer's output by a few percent


class UnsoundError(Exception):
    """A feature failed and left this process unfit to go on. The message completes "because"."""


class LoadCheck:
    """Turns on one feature at a time, and leaves it on only if the model still gives the plain path's results."""

    def __init__(
        self, models: Mapping[str, PolicyModel], config: Config, *, with_gradient: bool, decodes: bool, merge: bool
    ) -> None:
        """models: the "policy" and any "critic", on the plain path. `merge`: whether memory allows merged weights."""
        self._config = config
        self._decodes = decodes
        self._merge = merge
        self._restore = contextlib.ExitStack()
        self._subjects: dict[str, Subject] = {}  # by the prefix of their features' names
        self._on: dict[str, contextlib.ExitStack] = {}  # the features that are on; closing a stack turns one off
        for name, model in models.items():
            model.activation_checkpointing = model.device.type == "cuda"  # its probe is long, and must always fit
            self._restore.callback(setattr, model, "activation_checkpointing", False)
            _disturb_adapters(model, self._restore)
            reference = Reference(model, probes.learning_batch(model), with_gradient=with_gradient)
            prefix = "" if name == "policy" else f"{name}."
            self._subjects[prefix] = Subject(model, reference)

    @property
    def features(self) -> list[str]:
        """The names to try, in order. A critic never decodes."""
        names = []
        for prefix in self._subjects:
            is_policy = not prefix
            names += [prefix + name for name, feature in FEATURES.items() if is_policy or not feature.decodes]
        return names

    @property
    def unwanted(self) -> dict[str, str]:
        """The features that the settings or the memory plan rule out, each with the reason."""
        reasons = {}
        for full_name in self.features:
            if why := self._why_unwanted(full_name.rpartition(".")[2]):
                reasons[full_name] = why
        return reasons

    def attempt(self, full_name: str) -> FeatureVerdict:
        """Turn the feature on if it passes. Raises UnsoundError, or the error of running out of memory."""
        name = full_name.rpartition(".")[2]
        prefix = full_name.removesuffix(name)
        subject = self._subjects[prefix]
        feature = FEATURES[name]
        if feature.needs and prefix + feature.needs not in self._on:
            return FeatureVerdict(full_name, on=False, why=f"it needs {feature.needs}")
        with contextlib.ExitStack() as undo:
            try:
                feature.switch_on(subject, undo)
                if feature.decodes:
                    why = subject.reference.check_logprobs(probes.sampler_gap(subject.policy, self._config.sampling))
                else:
                    why = subject.reference.check_learning()
            except NotApplicableError as reason:
                return FeatureVerdict(full_name, on=False, why=str(reason))
            except Exception as error:
                return FeatureVerdict(full_name, on=False, why=_explain(error, subject.policy), fault=True)
            self._on[full_name] = undo.pop_all()
        return FeatureVerdict(full_name, on=True, why=why)

    def drop(self, full_name: str) -> None:
        """Turn the feature off, if it is on."""
        if undo := self._on.pop(full_name, None):
            undo.close()

    def add_vision(self, processor: Processor) -> None:
        """Let each model read pictures, if with the features that are on it reads one as transformers does.

        One that does not is refused only when it is given a picture, which a run with turns may never do.
        """
        for prefix, subject in self._subjects.items():
            policy = subject.policy
            if not is_multimodal(policy.model):  # only a critic, since the controller has loaded the policy's processor
                policy.why_no_vision = (
                    "it has no vision tower. Give a vision-language model as critic.model, or remove that"
                )
                continue
            try:
                policy.vision = Vision(policy.model, processor, policy.device)
                subject.reference.check_logprobs(pictures.learner_gap(policy, processor))
                if self._decodes and not prefix:
                    subject.reference.check_logprobs(pictures.sampler_gap(policy, processor, self._config.sampling))
            except Exception as error:
                policy.vision = None
                policy.why_no_vision = f"with a trial picture {_explain_or_refuse(error, policy)}"

    def close(self) -> list[str]:
        """Leave the weights as they were found, and return any notices."""
        self._restore.close()
        return [notice for subject in self._subjects.values() for notice in subject.reference.notices]

    def _why_unwanted(self, name: str) -> str | None:
        feature = FEATURES[name]
        config = self._config
        if not getattr(config.features, name):
            return f"features.{name} is false"
        if name == "prefix_tree" and not config.fast_path:
            return "fast_path is false"
        if feature.decodes and not self._decodes:
            return "vLLM does the sampling" if config.sampler.name == "vllm" else "nothing is sampled"
        if name == "merged_weights" and not self._merge:
            if config.memory.merge is False:
                return "memory.merge is false"
            return "the weights are 4-bit" if config.quantize else "the KV cache has a better use for that memory"
        return None


def _explain(error: Exception, policy: PolicyModel) -> str:
    """Return why a feature failed, if this process can carry on without it. Otherwise raise."""
    if devices.is_out_of_memory(error):
        raise error
    why = str(error) if isinstance(error, UnsupportedError) else f"it raised {summarize(error).rstrip('.')}"
    others_wait = policy.shards and not isinstance(error, ArchitectureError | MismatchError)  # in a collective
    if others_wait or isinstance(error, CaptureError):
        raise UnsoundError(why) from error
    if policy.device.type == "cuda":
        try:
            torch.cuda.synchronize(policy.device)
        except RuntimeError:  # after an illegal access, say, every later call fails too
            raise UnsoundError(why) from error
    return why


def _explain_or_refuse(error: Exception, policy: PolicyModel) -> str:
    try:
        return _explain(error, policy)
    except UnsoundError as unsound:  # a new process would only meet the same
        raise InputError(f"The model cannot be given pictures, because with a trial picture {unsound}.") from error


@torch.no_grad()
def _disturb_adapters(policy: PolicyModel, restore: contextlib.ExitStack) -> None:
    """Add noise to the LoRA adapters until `restore` is closed.

    A new adapter adds 0, and half of its gradient is 0, so a kernel that left it out would pass.
    """
    generator = torch.Generator().manual_seed(0)
    model = policy.model
    for layer in (*adapters.plain_layers(model), *adapters.dora_layers(model), *adapters.parameter_layers(model)):
        up: Any = local(layer.lora_B["default"].weight)
        restore.callback(up.copy_, up.clone())
        size = _ADAPTER_NOISE / (layer.scaling["default"] * layer.r["default"] ** 0.5)
        noise = size * torch.randn(up.shape, generator=generator)
        up += devices.upload(noise.numpy(), up.device)
