"""The settings for more than one device: the learners, where they run, and who samples."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from headway.config.agents import Url, Variable
from headway.config.schema import Count, Table, Text, Texts, Whole, listed


class Cluster(Table):
    """The learners. A run means the same on any number of them, and may resume on another."""

    learners: Count | None = None
    """Default: one for each GPU that nothing else has been given, or else one."""
    shard: Literal["auto"] | bool = "auto"
    """Split weights and optimizer state between them (FSDP2). `auto` does so only if a whole copy would not fit."""
    offload: bool = False
    """Keep the shards, and do the optimizer's work, in main memory."""
    ray: Text | None = None
    """Place the workers on the Ray cluster at this address, or `auto`. Needs the `ray` extra."""
    min_learners: Count = 1
    """The fewest with which to carry on when a node is lost and does not return."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.learners and self.min_learners > self.learners:
            raise ValueError("min_learners is above learners. Lower it")
        if self.offload and (self.shard is False or self.learners == 1):
            raise ValueError("offload moves shards, so it needs several learners and shard = true. Change or remove it")
        return self


class Sampler(Table):
    """Who draws the replies."""

    name: Literal["builtin", "vllm"] = "builtin"
    """`builtin` samples in the learners. Everything below is for `vllm`."""
    urls: Annotated[list[Url], BeforeValidator(listed)] = []
    """Servers that you run, one a replica. Default: headway starts and supervises its own."""
    key_env: Variable | None = None
    """The environment variable that holds their API key."""
    replicas: Count | Literal["auto"] = "auto"
    """How many servers to start. `auto` fills `gpus`, or else the learners' GPUs."""
    tensor_parallel: Count = 1
    """GPUs for each."""
    gpus: Annotated[list[Whole], BeforeValidator(listed)] = []
    """GPUs for the servers alone. Default: they share the learners', and sleep while those learn."""
    command: Texts = ["vllm", "serve"]
    """How to start one."""
    args: Texts = []
    """More flags for it."""
    concurrency: Count = 256
    """Requests under way on each."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        several = self.replicas not in ("auto", 1) or self.tensor_parallel > 1
        if self.name == "builtin" and (self.urls or self.gpus or self.args or several):
            raise ValueError('these settings are for vLLM. Set name = "vllm", or remove them')
        if self.urls and (self.gpus or self.args or several):
            raise ValueError("with urls you run the servers. Remove replicas, tensor_parallel, gpus and args")
        replicas = max(1, len(self.gpus) // self.tensor_parallel) if self.replicas == "auto" else self.replicas
        if self.gpus and len(self.gpus) != replicas * self.tensor_parallel:
            raise ValueError(f"gpus should list replicas × tensor_parallel = {replicas * self.tensor_parallel} GPUs")
        return self

    @property
    def shares_gpus(self) -> bool:
        """Whether vLLM runs on the learners' GPUs, if they have any."""
        return self.name == "vllm" and not (self.urls or self.gpus)
