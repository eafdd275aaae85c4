"""A learner's start: load the models, check the fast path, plan memory and set up the optimizer."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
import transformers

from headway import protocol
from headway.distributed.process_group import ProcessGroup
from headway.learner import assembly, model_files
from headway.learner.learner import Learner
from headway.learner.load_check.check import LoadCheck
from headway.models import devices, loading, new_adapter
from headway.models.anatomy import encoder_parameters, is_multimodal
from headway.models.policy import PolicyModel
from headway.models.processor import Processor, with_options
from headway.utils import user_files
from headway.utils.progress import Pace, phase


class Startup:
    """Takes a learner through its start: the constructor loads, `check` tries each feature, and `finish` ends it."""

    check: LoadCheck

    def __init__(self, load: protocol.Load, ranks: ProcessGroup) -> None:
        """Load the models onto their devices, on the plain path."""
        config = load.config
        self._load = load
        self._ranks = ranks
        sys.path[:0] = load.search_path
        user_files.pin(load.user_files)
        self.homes = assembly.homes_of(load, ranks)
        devices.use(self.homes["policy"])
        self._notices: list[str] = []
        for device in set(self.homes.values()):
            if notice := devices.other_holders(device):
                self._notices.append(notice)
        if config.device == "auto" and (cause := devices.unusable_gpus()):
            self._notices.append(f'Running on the CPU. {cause} To use the CPU on purpose, set device = "cpu".')
        dtype = devices.choose_dtype(config.dtype, self.homes["policy"])
        with phase("downloading and loading the model", Pace.PATIENT):
            trusted = config.trust_remote_code
            self.tokenizer = load.sources.tokenizer.load(transformers.AutoTokenizer, trust_remote_code=trusted)
            self.tokenizer.chat_template = config.chat_template or self.tokenizer.chat_template
            self._models = self._load_models(dtype)
            self.policy = self._models["policy"]
            writes_result = load.purpose in ("train", "export")
            self.model_files: dict[str, bytes] = {}
            if writes_result:
                own_template = not config.chat_template
                self.model_files = model_files.read(load.sources.policy, self.policy.model, with_template=own_template)
                self.model_files |= with_options(self.model_files, self.policy.model.config, config.images.processor)
        self._notices += self._model_notices(writes_result)
        if load.shard:
            with phase("sharding the model", Pace.OPAQUE):
                for model in self._models.values():
                    model.shard(ranks, dtype, offload=config.cluster.offload)
        with phase("planning memory", Pace.OPAQUE):
            shards = ranks.size if load.shard else 1
            self._planner = assembly.planner_for(load, self._models, self.homes, ranks, shards=shards)

    def begin_check(self) -> protocol.PendingFeatures:
        """Run the plain path, against which each feature will be tried. An export runs no model, and tries none."""
        load = self._load
        policy = self.policy
        with phase("checking the plain path", Pace.OPAQUE):
            self.check = LoadCheck(
                {} if load.purpose == "export" else self._models,
                load.config,
                with_gradient=load.trains,
                decodes=load.decodes,
                merge=self._planner.plan().limits.merge,
            )
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        platform = f"{devices.describe(policy.device)}, {policy.dtype}, {versions}"
        return protocol.PendingFeatures(self.check.features, self.check.unwanted, platform)

    def finish(self) -> tuple[protocol.Loaded, Learner | None]:
        """End the load check, and return a report for the controller and, if the load is for training, the Learner."""
        load = self._load
        policy = self.policy
        if load.pictures:
            with phase("trying a picture", Pace.OPAQUE):
                self.check.add_vision(self._load_processor())
        notices = self._notices + self.check.close()
        del self.check  # its gradients make room for the optimizer's state
        devices.release_memory()
        learner = None
        if load.purpose == "train":
            with phase("setting up the optimizer", Pace.PATIENT):
                if load.config.kl.coef and (load.sources.policy.base or not policy.adapter):
                    policy.keep_reference()
                learner = Learner(load.config, self._ranks, policy, self._models.get("critic"))
        loaded = protocol.Loaded(
            description=self._describe(),
            notices=notices,
            shared=all(model.fast.prefix_tree for model in self._models.values()),
            limits=self._planner.plan(may_merge=policy.fast.merged_weights).limits,
            longest_sequence=self._planner.tokens_that_fit(checkpointing=True),
        )
        return loaded, learner

    def _load_models(self, dtype: torch.dtype) -> dict[str, PolicyModel]:
        load = self._load
        if load.purpose in ("eval-model", "teach"):
            return {"policy": loading.load_frozen(load.sources.policy, load.config, self.homes["policy"], dtype)}
        if load.shard:
            return assembly.load_models(load, dict.fromkeys(self.homes, torch.device("cpu")), None)
        return assembly.load_models(load, self.homes, dtype)

    def _model_notices(self, writes_result: bool) -> Iterator[str]:
        """Yield a notice for each way in which the model is trained or written otherwise than one might expect."""
        load = self._load
        source = load.sources.policy
        model = self.policy.model
        if writes_result and is_multimodal(model) and self.model_files.keys().isdisjoint(model_files.PROCESSOR_CONFIGS):
            yield f"No processor's files were found for {source.root.name}, so the result will have none."
        if not (load.trains and self.policy.adapter):
            return
        if not source.base and (notice := new_adapter.experts_left_out(model, load.config.lora)):
            yield notice
        if any(".default" in name and not p.requires_grad for name, p in encoder_parameters(model).items()):
            yield f"{source.name} also adapts the vision tower or its projector. That part is kept, and not trained."
            if load.config.sampler.name == "vllm":
                yield (
                    "vLLM leaves out an adapter's part in the vision tower, so for pictures it would sample from "
                    'another model. For pictures, merge the adapter first, or use sampler = "builtin".'
                )

    def _load_processor(self) -> Processor:
        config = self._load.config
        model = self._load.sources.policy
        return Processor(model, self.tokenizer, config.images.processor, trust_remote_code=config.trust_remote_code)

    def _describe(self) -> str:
        load = self._load
        policy = self.policy
        precision = str(policy.dtype).removeprefix("torch.")
        path = "fast" if policy.fast.prefix_tree else "plain"
        parts = [f"{load.sources.policy.name} on {policy.device} in {precision}", f"{path} path"]
        if load.purpose == "export":  # it computes nothing, and an adapter's base is loaded in any precision
            return f"Loaded {load.sources.policy.name}."
        if load.purpose == "teach":
            parts[0] = f"The teacher is {parts[0]}"
        if self._ranks.size > 1:
            parts.append(f"{self._ranks.size} learners ({'sharded' if load.shard else 'replicated'})")
        if load.purpose == "train":
            trained = sum(parameter.numel() for parameter in policy.trained.values())
            parts.append(f"{trained:,} trained parameters{' (LoRA)' if policy.adapter else ''}")
        return ", ".join(parts)
