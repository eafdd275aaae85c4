"""The settings as typed keywords, which an editor completes. A test keeps them in step with `Config`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

from headway.config.agents import Episodes, Judge, Mcp, Tool
from headway.config.algorithm import KL, Algorithm, Critic
from headway.config.curriculum import Curriculum
from headway.config.evaluation import Eval
from headway.config.images import Images
from headway.config.sandbox import Sandbox
from headway.config.scale import Cluster, Sampler
from headway.config.stopping import EarlyStop
from headway.config.tables import (
    Checkpoint,
    Deadlines,
    Features,
    Lora,
    Memory,
    Notify,
    Optimizer,
    Recovery,
    Reward,
    Sampling,
    UserCode,
)
from headway.config.teacher import Teacher
from headway.config.trackers import Tracker

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Name = str | os.PathLike[str]  # a hub name or a path
Code = str | Callable[..., Any]  # "file.py:name", or the function itself
Dict = Mapping[str, Any]  # a table, in place of its class
OneOrMore: TypeAlias = T | Sequence[T]


class LoraConfig(Protocol):
    """peft's LoraConfig, which headway does not import."""

    r: int
    lora_alpha: int


class Keywords(TypedDict, total=False):
    """Every setting. All may be left out, since a settings file may give them."""

    model: Name
    data: Name | Iterable[Any]
    rewards: OneOrMore[Name | Code | Reward | Dict]
    tools: OneOrMore[Code | Tool | Dict]
    mcp: OneOrMore[Mcp | Dict]
    environment: Code | None
    environments: Mapping[str, Code]
    agent: Code | None
    gym: Code | None
    trackers: OneOrMore[str | Tracker | Dict]
    out: Name
    fork: Name | None
    steps: int | None
    epochs: float | None
    prompts_per_step: int
    group_size: int
    seed: int
    max_lag: int
    shuffle: bool
    prompt_column: str
    completion_column: str
    data_dialect: Literal["plain", "swift", "tinyzero"]
    data_encoding: str | None
    system_prompt: str | None
    chat: bool | None
    chat_template: Name | None
    chat_template_args: Mapping[str, Any]
    max_prompt_tokens: int | None
    long_prompts: Literal["skip", "truncate", "error"]
    tokenizer: Name | None
    trust_remote_code: bool
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    device: str
    fast_path: bool
    train_layers: int | None
    quantize: Literal["4bit"] | None

    algorithm: str | Algorithm | Dict
    curriculum: str | Curriculum | Dict
    kl: KL | Dict
    critic: Critic | Dict | None
    teacher: Name | Teacher | Dict | None
    sampling: Sampling | Dict
    images: Images | Dict
    lora: Lora | LoraConfig | Dict
    optimizer: Optimizer | Dict
    cluster: Cluster | Dict
    sampler: str | Sampler | Dict
    episodes: Episodes | Dict
    sandbox: str | Sandbox | Dict
    judge: Judge | Dict | None
    eval: Eval | Dict | None
    early_stop: EarlyStop | Dict | None
    checkpoint: Checkpoint | Dict
    deadlines: Deadlines | Dict
    recovery: Recovery | Dict
    user_code: UserCode | Dict
    memory: Memory | Dict
    features: Features | Dict
    notify: Notify | Dict


def spelled_out(function: F) -> F:
    """Put the keywords into the function's signature at run time, where a notebook looks for what to complete."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    kind = inspect.Parameter.KEYWORD_ONLY
    keywords = [inspect.Parameter(name, kind, default=...) for name in Keywords.__annotations__]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords, rest])
    return function
