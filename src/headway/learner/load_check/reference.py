"""What the model gives in float32 when it is run in the ordinary way, and how far from that a feature may be."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headway.distributed.fsdp import local
from headway.errors import InputError
from headway.models import devices
from headway.models.anatomy import blocks_of, has_experts
from headway.models.attention import UnsupportedError
from headway.models.patching import replace_forward
from headway.models.policy import PolicyModel
from headway.types import MicroBatch
from headway.utils.text import summarize

_LEAST_ALLOWED = 2e-3
_LARGE_ERROR = 0.5
_ASSUMED_ERROR = 0.04  # of half precision, where the probe cannot show it
_TOKEN_WEIGHT = 0.125  # about what a token has in float16 training, with the loss scale
_LOWER_SCALE = 64


class MismatchError(UnsupportedError):
    """A feature's passes ran to their end, and gave another result."""


@dataclass(frozen=True, slots=True)
class _Result:
    logprobs: Tensor
    gradients: dict[str, Tensor]  # of a sharded parameter, this rank's rows

    @property
    def is_finite(self) -> bool:
        return all(bool(gradient.isfinite().all()) for gradient in self.gradients.values())


class Reference:
    """The plain path's log-probs and gradient on a probe batch, against which each feature is compared.

    A feature may be off by a small multiple of what the plain path itself loses by not running in float32.
    """

    def __init__(self, policy: PolicyModel, batch: MicroBatch, *, with_gradient: bool) -> None:
        """Run the plain path, in its own precision and in float32. Raises InputError if it loses a gradient."""
        self._policy = policy
        self.batch = batch
        self._with_gradient = with_gradient
        signs = np.random.default_rng(0).choice([-1, 1], sum(len(sample.ids) for sample in batch))
        self._weights = policy.tensor(signs) * _TOKEN_WEIGHT
        self.mean_logit = 0.0
        self.notices: list[str] = []
        with _every_layer_differentiable(policy.model), policy.autocast():
            plain = self._measure(self._plain_logprobs)
        if policy.dtype == torch.float16 and not policy.shards and not plain.is_finite:
            self._weights /= _LOWER_SCALE  # as an update would lower its loss scale
            with policy.autocast():
                plain = self._measure(self._plain_logprobs)
        self._truth = plain
        self._own_errors = (0.0, 0.0)  # of its log-probs and of its gradient
        if policy.dtype != torch.float32:
            self._measure_in_float32(plain)
        if not self._truth.logprobs.isfinite().all():
            raise InputError("The model's logits are not finite even before training, so its weights may be damaged.")

    def check_learning(self) -> str:
        """Run the probe as an update would. Return how close it came, or raise MismatchError."""
        policy = self._policy
        result = self._measure(lambda: policy.logprobs(policy.features(self.batch), self.batch, temperature=1.0)[0])
        if lost := [name for name in self._truth.gradients if name not in result.gradients]:
            raise MismatchError(f"it leaves {len(lost)} trained parameters with no gradient, such as {lost[0]}")
        logprob_error, gradient_error = self._errors(result)
        found = self.check_logprobs(logprob_error)
        if not self._with_gradient:
            return found
        allowed = _allowed(self._own_errors[1])
        if not gradient_error <= allowed:  # NaN fails too
            raise MismatchError(f"its gradient is off by {gradient_error:.1%}, where {allowed:.1%} is allowed")
        return f"{found}, and its gradient within {gradient_error:.2%}"

    def check_logprobs(self, error: float) -> str:
        """Return in words how close the log-probs came, or raise MismatchError if their error is too large."""
        allowed = _allowed(self._own_errors[0])
        if not error <= allowed:  # NaN fails too
            raise MismatchError(f"its log-probs are off by {error:.3f}, where {allowed:.3f} is allowed")
        return f"its log-probs are within {error:.1e}"

    def _measure_in_float32(self, plain: _Result) -> None:
        try:
            with _in_float32(self._policy):
                self._truth = self._measure(self._plain_logprobs)
            self._own_errors = self._errors(plain)
            if has_experts(self._policy.model):  # rounding may send a token to another expert in any pass but this one
                self._own_errors = max(self._own_errors[0], _ASSUMED_ERROR), max(self._own_errors[1], _ASSUMED_ERROR)
        except (RuntimeError, TypeError) as error:
            if self._policy.shards or devices.is_out_of_memory(error):
                raise
            self._own_errors = (_ASSUMED_ERROR, _ASSUMED_ERROR)
            self.notices.append(f"The load check is looser, since the model fails in float32 ({summarize(error)}).")

    def _measure(self, logprobs_of: Callable[[], Tensor]) -> _Result:
        """Return the log-probs, and the gradient of a fixed weighted sum of them. Leave no gradient in the model."""
        policy = self._policy
        try:
            with torch.set_grad_enabled(self._with_gradient):
                logprobs = logprobs_of()
                loss = (logprobs * self._weights).sum()
            if loss.requires_grad:
                with torch.autocast(policy.device.type, enabled=False):
                    loss.backward()
            gradients = {name: local(p.grad) for name, p in policy.trained.items() if p.grad is not None}
            return _Result(logprobs.detach(), gradients)
        finally:
            policy.release()
            policy.model.zero_grad()

    def _plain_logprobs(self) -> Tensor:
        tokens, mask, wanted = self._policy.padded(self.batch)
        output = self._policy.model(input_ids=self._policy.tensor(tokens.ids), attention_mask=mask, use_cache=False)
        logits = output.logits.flatten(0, -2)[wanted].float()
        self.mean_logit = float(logits.detach().mean(-1).abs().mean())
        targets = self._policy.tensor(np.concatenate([sample.ids for sample in self.batch]))
        return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]  # type: ignore[no-any-return]

    def _errors(self, result: _Result) -> tuple[float, float]:
        """Return the log-probs' mean absolute error, and the gradient's relative error."""
        squared_error = 0.0
        squared_norm = 0.0
        for name, truth in self._truth.gradients.items():
            squared_error += float((truth - result.gradients.get(name, 0)).norm()) ** 2
            squared_norm += float(truth.norm()) ** 2
        logprob_error = float((result.logprobs - self._truth.logprobs).abs().mean())
        gradient_error = math.sqrt(squared_error / (squared_norm or 1))
        return logprob_error, gradient_error


def _allowed(own_error: float) -> float:
    """Return a small multiple of the plain path's own error. Where that is large already, little more is allowed."""
    if not math.isfinite(own_error):
        return _LARGE_ERROR
    return max(_LEAST_ALLOWED, min(4 * own_error, _LARGE_ERROR), 1.5 * own_error)


@contextlib.contextmanager
def _every_layer_differentiable(model: nn.Module) -> Iterator[None]:
    """Raise InputError if the pass run meanwhile lost a gradient. Comparing two passes would not show that.

    A kernel with no backward either gives an output that is cut off from its input, or strands the layers before it.
    """
    cut: dict[str, None] = {}
    trained: dict[str, None] = {}
    reached: set[str] = set()

    def watch(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not (torch.is_grad_enabled() and isinstance(output, Tensor) and output.is_floating_point()):
            return
        given = inputs[0] if inputs and isinstance(inputs[0], Tensor) else output
        if given.requires_grad and not output.requires_grad and given.shape == output.shape:
            cut[f"{name} ({type(module).__name__})"] = None
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            trained[name] = None
            if output.requires_grad:
                output.register_hook(lambda _: reached.add(name))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(functools.partial(watch, name)))
        yield
    stranded = [name for name in trained if name not in reached]
    if cut or stranded:
        found = f"{next(iter(cut))} has no backward pass" if cut else f"no gradient reaches {stranded[0]}"
        raise InputError(
            f"The model would train on a wrong gradient: {found}. That is usually a kernel made for inference. "
            "Unset USE_HUB_KERNELS, or switch the kernel off in the model's own code."
        )


@contextlib.contextmanager
def _in_float32(policy: PolicyModel) -> Iterator[None]:
    """Run the model in float32 within the block.

    Each layer's weights are widened only while it runs, and none of its activations are kept, so that any model fits.
    """
    blocks = blocks_of(policy.model)
    inside = set(blocks.modules())
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, policy, "activation_checkpointing", policy.activation_checkpointing)
        policy.activation_checkpointing = False  # its second pass would not be widened
        for block in blocks:
            forward = functools.partial(_widened, list(block.modules()), block.forward)
            checkpointed = functools.partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
            replace_forward(block, checkpointed, undo)
        for module in policy.model.modules():
            has_own_parameters = next(module.parameters(recurse=False), None) is not None
            if module in inside or not has_own_parameters:
                continue
            if isinstance(module, nn.Embedding):
                undo.enter_context(module.register_forward_hook(lambda _module, _inputs, output: output.float()))
            else:
                replace_forward(module, functools.partial(_widened, [module], module.forward), undo)
        yield


def _widened(modules: list[Any], forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `forward` while the modules' half-precision parameters are replaced by float32 copies."""
    with contextlib.ExitStack() as undo:
        for module in modules:
            for name, parameter in list(module._parameters.items()):
                if parameter is not None and parameter.dtype in (torch.bfloat16, torch.float16):
                    undo.callback(module._parameters.__setitem__, name, parameter)
                    module._parameters[name] = parameter.float()
            if hasattr(module, "compute_dtype"):  # a 4-bit layer
                undo.callback(setattr, module, "compute_dtype", module.compute_dtype)
                module.compute_dtype = torch.float32
        return forward(*arguments, **options)
