"""The controller's requests to a learner, and the replies. The learner decides nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, TypeVar

from headway.config.config import Config
from headway.config.tables import Sampling
from headway.model_ref import ModelRef, ModelRefs
from headway.picture import Pictures
from headway.types import Completion, Floats, Ids, MicroBatch, content_key

R = TypeVar("R", covariant=True)
USABLE = 0.9  # of a device's memory; the rest is for the allocator's gaps and the runtime itself
LONG_PROMPT = 128  # tokens from which a prompt is worth a pass of its own


class Request(Generic[R]):
    """A request whose reply is an R."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """How work is cut up to fit in memory. The gradient does not depend on it."""

    micro_batch_tokens: int
    sampling_rows: int
    activation_checkpointing: bool
    merge: bool  # whether the sampler may hold a second copy of the weights
    cache_tokens: int  # in the sampler's KV cache
    reduce_once: bool = False  # whether sharded learners keep whole gradients until an update's last micro-batch
    sequence_parallel: bool = False  # whether all learners share each micro-batch
    kept_tokens: int = 0  # of long prompts, whose activations the sampler may keep for the update that follows


@dataclass(frozen=True)
class Listen(Request[int]):
    """Open the learners' rendezvous store on this address. The reply is its port."""

    host: str


@dataclass(frozen=True, kw_only=True)
class Join(Request[None]):
    """Join the learners' process group, and try a collective."""

    rank: int
    size: int
    host: str
    port: int
    device: str
    neighbours: int  # learners on this machine, itself included


@dataclass(frozen=True)
class GatherWeights(Request[None]):
    """Hold whole weights until asked for something other than samples, so that decoding enters no collective."""


@dataclass(frozen=True, slots=True)
class PendingFeatures:
    """The features that the load check has to try, in order."""

    features: list[str]
    unwanted: dict[str, str]  # those that the settings or this learner's memory rule out, and why
    platform: str  # the device and the versions on which what it finds will hold


@dataclass(frozen=True, kw_only=True)
class Load(Request[PendingFeatures]):
    """Load the models on the plain path. `TryFeature` and then `Prepare` follow."""

    config: Config
    sources: ModelRefs
    prompt_tokens: int  # of a long prompt, for planning memory
    search_path: list[str]
    user_files: Mapping[str, bytes] = field(default_factory=dict)  # as the run began with them, for a custom loss
    purpose: Literal["train", "check", "eval-checkpoint", "eval-model", "teach", "export"] = "train"
    pictures: bool = False  # whether the data has any, or turns may bring some
    shard: bool = False
    device: str | None = None  # where it was placed; by default `config.device`
    reward_models: tuple[tuple[ModelRef, str], ...] = ()  # each with its device, for planning memory

    @property
    def trains(self) -> bool:
        """Whether the models are wanted as they are for training, with gradients and any critic."""
        return self.purpose in ("train", "check")

    @property
    def decodes(self) -> bool:
        """Whether the built-in sampler will be asked for anything."""
        if self.purpose != "train":
            return self.purpose != "teach"
        config = self.config
        evaluates = bool(config.eval and config.rewarded)
        return config.sampler.name == "builtin" and (evaluates or not config.algorithm.supervised)


@dataclass(frozen=True, slots=True)
class FeatureVerdict:
    """What the load check found of one feature."""

    feature: str
    on: bool
    why: str  # completes "because"
    fault: bool = False  # whether it should have worked here, so that the user is warned


@dataclass(frozen=True)
class TryFeature(Request[FeatureVerdict]):
    """Turn a feature on, and leave it on only if it gives the plain path's result."""

    feature: str


@dataclass(frozen=True)
class DropFeature(Request[None]):
    """Turn off the feature just tried, because another rank could not use it."""

    feature: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Loaded:
    """What a learner reports once it is ready: what it loaded, any warnings, and the limits that fit its memory."""

    description: str
    notices: list[str]
    shared: bool  # whether prompts are shared in a prefix tree
    limits: Limits
    longest_sequence: int  # an estimate of what fits in memory at the lowest limits


@dataclass(frozen=True)
class Prepare(Request[Loaded]):
    """End the load check, plan memory, and set up the optimizer if there is to be one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DevicePlan:
    """The estimated use of one device's memory, in parts that are named for the user."""

    device: str
    capacity: int  # in bytes, as are the parts
    resident: dict[str, int]  # what is always held
    phases: dict[str, dict[str, int]]  # what "learning" and "sampling" each add to that

    @property
    def parts(self) -> dict[str, int]:
        """What is held at the peak."""
        return self.resident | max(self.phases.values(), key=lambda parts: sum(parts.values()))


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    """The limits chosen for one learner, and what each of its devices would hold under them."""

    devices: list[DevicePlan]
    limits: Limits
    checkpoint_bytes: int

    @property
    def fits(self) -> bool:
        return all(sum(device.parts.values()) <= device.capacity for device in self.devices)


@dataclass(frozen=True, kw_only=True)
class PlanMemory(Request[MemoryPlan]):
    """Work out what would be held where, from the models' shapes alone."""

    load: Load
    gpu_bytes: int | None = None  # plan for GPUs of this size instead of for this machine
    shards: int = 1


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class GenerationRequest:
    """A request for one completion, which follows `prompt_ids` and then `earlier`."""

    prompt_ids: Ids  # what other requests may share
    seed: int
    max_new_tokens: int
    stop: list[str] = field(default_factory=list)
    episode: int | None = None  # given if another turn may follow this one
    earlier: Sequence[int] = ()  # that episode's tokens between the prompt and this turn
    prompt_pictures: Pictures = ()
    earlier_pictures: Pictures = ()  # counted from the start of `earlier`
    begun: Completion | None = None  # its first tokens, if older weights have sampled some

    @property
    def prompt_key(self) -> bytes:
        return content_key(self.prompt_ids, self.prompt_pictures)

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + len(self.earlier) + self.max_new_tokens


@dataclass(frozen=True, kw_only=True)
class Sample(Request[list[Completion]]):
    """Sample a whole completion for each of `generations`. The reply has them in the same order."""

    generations: list[GenerationRequest]
    sampling: Sampling
    eos_ids: frozenset[int]
    limits: Limits
    greedy: bool = False

    @property
    def longest(self) -> int:
        """The most tokens that a sequence may come to."""
        return max(generation.max_length for generation in self.generations)


@dataclass(frozen=True, kw_only=True)
class SampleTurns(Request[dict[int, Completion]]):
    """Take in these turns and sample for a moment. The reply is whichever turns have finished, by their numbers.

    A completion without turns counts as one turn.
    """

    turns: dict[int, GenerationRequest]
    ended: list[int]  # episodes that will have no more turns
    anew: bool  # forget every turn and episode so far
    longest: int  # tokens in the longest sequence under way
    sampling: Sampling
    eos_ids: frozenset[int]
    limits: Limits
    greedy: bool
    batch_size: int = 0  # if all the turns come in the first request: how many are unfinished


@dataclass(frozen=True)
class SuspendSampling(Request[dict[int, Completion]]):
    """Stop sampling. The reply is what the unfinished turns have so far, by their numbers."""


OutputName = Literal["old_logprobs", "ref_logprobs", "old_values"]
ModelOutputs = dict[OutputName, Floats]
"""The fields of one TrainingSample that `ComputeLogprobs` fills in."""


@dataclass(frozen=True, kw_only=True)
class ComputeLogprobs(Request[list[ModelOutputs]]):
    """Run the models with no gradient. `old`, `reference` and `values` say which outputs are wanted."""

    batches: list[MicroBatch]
    old: bool
    reference: bool
    values: bool
    limits: Limits
    temperature: float


@dataclass(frozen=True, slots=True, kw_only=True)
class UpdateResult:
    """What one learner measured in one optimizer step."""

    loss: float  # of the whole update, whereas `tokens` and `sums` are this learner's
    grad_norm: float  # before clipping
    applied: bool  # False if the loss or a gradient was not finite
    tokens: int
    sums: dict[str, float] = field(default_factory=dict)  # statistics, summed over those tokens


@dataclass(frozen=True, kw_only=True)
class Update(Request[UpdateResult]):
    """Take one optimizer step, with the gradient accumulated over these micro-batches."""

    batches: list[MicroBatch]
    lr: float
    critic_lr: float
    kl_coef: float  # in the loss
    value_weight: float  # of each token's value loss
    policy: bool  # False while only the critic learns
    limits: Limits
    importance_band: Sequence[float] | None = None  # see `algorithm.importance_band`


@dataclass(frozen=True)
class Save(Request[dict[str, int]]):
    """Write weights and optimizer state into a folder. The reply is each file's CRC-32."""

    folder: Path


@dataclass(frozen=True)
class Restore(Request[None]):
    """Load a checkpoint's weights, and its optimizer state if the learner is training."""

    folder: Path


@dataclass(frozen=True)
class PublishWeights(Request[None]):
    """Write the policy's adapter, or else its weights in the compute precision, for another sampler to load."""

    folder: Path


@dataclass(frozen=True)
class Export(Request[None]):
    """Write the adapter or the whole model, with its tokenizer. `merge` folds an adapter into its base model."""

    folder: Path
    merge: bool = False
    dtype: str = "float32"  # of a whole model; an adapter is always float32


@dataclass(frozen=True, slots=True, kw_only=True)
class Refusal:
    """The reply to a request that could not be met. The learner is still sound, unless the cause is a "feature"."""

    cause: Literal["input", "memory", "disk", "numbers", "feature"]
    message: str
    stack: str = ""
