"""The one schema behind the TOML keys, the dotted flags, the keyword arguments and the reference page."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, field_validator, model_validator

from headway.core.agents import Episodes, Judge, Mcp, Tool
from headway.core.algorithms import KL, Algorithm, Critic
from headway.core.errors import did_you_mean
from headway.core.events import Patience
from headway.core.functions import Function
from headway.core.schema import Code, Count, Device, NonNegative, Positive, Share, Table, Text, Texts, Whole, listed
from headway.core.sealed import seal

BUILTIN_REWARDS = ("math", "format", "exact", "length")


def _as_data(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        raise ValueError(f"give one list of rows or one split, not a mapping (this one has {list(value)[:5]})")
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return value if hasattr(value, "column_names") else _records(value)
    raise ValueError(f"give a JSONL file, a list of rows or a datasets.Dataset, not a {type(value).__name__}")


def _records(rows: Any) -> list[object]:
    records = rows.to_dict("records") if hasattr(rows, "iterrows") else rows
    return [{str(k): seal(v) for k, v in row.items()} if isinstance(row, Mapping) else seal(row) for row in records]


Data = Annotated[
    Any,
    PlainValidator(_as_data),
    PlainSerializer(lambda data: data if isinstance(data, str) else f"<{len(data)} rows from Python>"),
]


class Reward(Table):
    """One source of reward. In `rewards`, a string or a function stands for a table with only `use` or `model`."""

    use: Code | None = None
    """`file.py:name`, `module:name`, a built-in (`math`, `format`, `exact`, `length`), or a callable."""
    model: str | None = None
    """A reward model, by hub name or folder, instead of `use`."""
    name: Text | None = None
    """Its name in the metrics. Default: the function's or the model's."""
    weight: float = 1.0
    """What its score is multiplied by in the total."""
    args: dict[str, Any] = {}
    """More keyword arguments for the function."""
    batch: Literal["sample", "group", "step"] = "group"
    """How many replies one call gets. A reward model gets the whole step."""
    split: bool = True
    """Whether a failed call may be tried sample by sample, to find the guilty one."""
    workers: Count | None = None
    """Give it this many processes of its own. 1 suits a function that holds a model or keeps state."""
    device: Device | None = None
    """The one device that its processes see."""
    tokenizer: str | None = None
    """A reward model's tokenizer. Default: its own."""
    label: int | str | None = None
    """For a classifier: the label whose probability is the reward."""
    logit: bool = False
    """Use that label's logit instead of its probability."""
    batch_size: Count = 16
    """Texts in one forward pass of a reward model."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        table = dict(given) if isinstance(given, dict) else {"use": given}
        use = table.get("use")
        if isinstance(use, str) and ":" not in use and not use.startswith("<"):
            if use in BUILTIN_REWARDS:
                table["use"] = Function(use)
            elif use.endswith(".py"):
                raise ValueError(f'"{use}" needs the function\'s name too, as in "{use}:my_reward"')
            elif "/" in use:
                table["model"] = table.pop("use")
            else:
                raise ValueError(
                    f'there is no built-in reward "{use}".{did_you_mean(use, BUILTIN_REWARDS)} '
                    f'Give one of {", ".join(BUILTIN_REWARDS)}, a "file.py:name", or a reward model\'s name'
                )
        return {"batch": "step", "workers": 1} | table if table.get("model") else table

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.use is None) == (self.model is None):
            raise ValueError("give exactly one of use (a function) and model (a reward model)")
        if self.use and (self.label is not None or self.tokenizer or self.logit):
            raise ValueError("label, logit and tokenizer belong to a reward model. Pass a function's options in args")
        return self

    @property
    def title(self) -> str:
        return self.name or (self.use.name if self.use else Path(self.model or "").name)


class Sampling(Table):
    """How replies are drawn. The model's own generation settings are ignored, except its EOS ids."""

    max_new_tokens: Count = 256
    """The longest reply."""
    temperature: Positive = 1.0
    """Also used for the learner's log-probs. Evaluation is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that together hold this much probability."""
    top_k: Whole = 0
    """Draw from this many likeliest tokens. 0 is all."""
    repetition_penalty: Positive = 1.0
    """Above 1, discourages tokens that are already in the prompt or the reply."""
    stop: Texts = []
    """Strings that end a reply. Rewards see the text before the match; all sampled tokens are trained."""
    eos_token_ids: Annotated[list[Whole], BeforeValidator(listed)] = []
    """Ids that end a reply, beside those of the tokenizer and the model."""


class Lora(Table):
    """Low-rank adapters. If `model` is an adapter, its own shape is used instead."""

    rank: Whole = 16
    """0 trains the model's own weights."""
    alpha: Positive | None = None
    """Default: twice the rank."""
    targets: Texts = []
    """Names of the linear layers to adapt. Default: all but the output layer."""


class Optimizer(Table):
    """AdamW and its schedule."""

    lr: NonNegative | None = None
    """Default: 1e-5 with LoRA, else 1e-6."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises to `lr`."""
    final_lr_share: Share = 0.0
    """The share of `lr` toward which a falling schedule heads."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's β1 and β2."""
    eps: Positive = 1e-8
    """AdamW's ε."""
    weight_decay: NonNegative = 0.0
    """For matrices, not for biases or norms."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""


class Eval(Table):
    """Greedy evaluation on held-out prompts: before step 1, every so often, and at the end."""

    data: Data
    """Rows like those of `data`."""
    every: Count = 10
    """Steps between evaluations."""
    limit: Count | None = None
    """Use only this many first rows."""


class Checkpoint(Table):
    """Checkpoints are written as often as about 1% of the time allows. The journal covers the steps between."""

    keep: Count = 3
    """How many of the newest to keep. The one that evaluated best is kept too."""
    every: Count | None = None
    """Write one at every this many steps instead."""
    longest_interval: Positive = 900
    """Seconds after which one is written, whatever it costs."""
    journal_gb: Positive = 2.0
    """Past this size, journal steps that no recovery needs are thinned to one group, and then dropped."""


class Deadlines(Table):
    """All in seconds. Time in which the whole job was suspended does not count."""

    reward: Positive = 60
    """For one call of a reward, not counting its import."""
    tool: Positive = 60
    """For one call of a tool, and for an MCP server to connect or to list its tools."""
    judge: Positive = 120
    """For the judge to score one group, retries included."""
    episode: Positive = 600
    """For all that an episode does outside the sampler."""
    outage: Positive = 600
    """For a judge or an MCP server that is down to come back."""
    stall: Annotated[float, Field(ge=1)] = 30
    """For one of headway's own processes to show any progress."""
    startup: Positive = 900
    """For work that cannot report progress, such as an import. Reading or writing data starts it afresh."""


class Recovery(Table):
    """When to carry on and when to give up."""

    restarts: Whole = 5
    """Restarts in a row, with no new step between them, before giving up."""
    patience: Count = 3
    """Bad steps in a row before giving up: most rewards failed, nothing was usable, or the loss was not finite."""
    max_failed: Share = 0.5
    """The share of failed episodes above which a step is bad."""
    failed_score: float | None = None
    """The reward of an episode whose scoring failed. Default: leave the episode out."""


class UserCode(Table):
    """The processes that run rewards."""

    workers: Count | None = None
    """The most processes in the shared pool, which grows only while calls queue. Default: the cores, from 4 to 16."""
    memory_gb: Positive | None = None
    """The resident memory allowed to one process and its children. Default: a quarter of the machine's."""


class Memory(Table):
    """Where to start. headway works these out, and lowers them if memory runs out; the gradient stays the same."""

    micro_batch_tokens: Count | None = None
    """Tokens in one pass of the learner."""
    sampling_rows: Count | None = None
    """Replies decoded together."""
    activation_checkpointing: bool | None = None
    """Recompute activations instead of keeping them."""
    merge: bool | None = None
    """Sample from a second, merged copy of the weights, which is faster. `false` saves its memory."""


class Notify(Table):
    """Who is told when a run gives up. Neither setting is written to the run folder."""

    webhook: Annotated[str, Field(pattern=r"^https?://")] | None = None
    """A URL that gets a JSON object with `text`, `run` and `exit_code`."""
    command: Texts = []
    """A program and its arguments. It gets the same JSON on standard input."""


class Config(Table):
    """Only `model`, `data` and a source of reward are required: `rewards`, a judge, an agent or an environment."""

    model: Text
    """A hub name or a folder: a causal language model, or a LoRA adapter to train on."""
    data: Data
    """A JSONL file; in Python also a list of rows or a `datasets.Dataset`."""
    rewards: Annotated[list[Reward], BeforeValidator(listed)] = []
    """Their weighted sum is an episode's reward."""
    tools: Annotated[list[Tool], BeforeValidator(listed)] = []
    """Python functions that the model may call."""
    mcp: Annotated[list[Mcp], BeforeValidator(listed)] = []
    """MCP servers whose tools the model may call."""
    environment: Code | None = None
    """Makes an object with `reset`, whose other public methods are tools, as TRL's `environment_factory` does."""
    environments: dict[Text, Code] = {}
    """Several such factories by name, of which a row's `environment` column picks one."""
    agent: Code | None = None
    """Your own function that plays an episode, through an OpenAI-compatible endpoint."""
    out: Path = Path("runs/run")
    """The run folder. Default: `runs/` and the name of the settings file or script."""
    steps: Count | None = None
    """Rounds of sampling. Default: one epoch."""
    epochs: Positive | None = None
    """Instead of `steps`: as many steps as take this many passes over the data."""
    prompts_per_step: Count = 8
    """Prompts in one step."""
    group_size: Count = 8
    """Replies to each prompt."""
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Decides the data order, the adapter's start and every sampled token."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    prompt_column: Text = "prompt"
    """The column that holds text or chat messages."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    chat: bool | None = None
    """Treat text prompts as a user's message, and apply the chat template. Default: if `system_prompt` is set."""
    chat_template_args: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    max_prompt_tokens: Count | None = None
    """Default: what the model's context leaves beside `sampling.max_new_tokens`."""
    long_prompts: Literal["skip", "truncate", "error"] = "skip"
    """What to do past that limit. `truncate` keeps the prompt's end; `error` checks every row before training."""
    tokenizer: str | None = None
    """Default: the model's."""
    trust_remote_code: bool = False
    """Let transformers run code from the model's repository."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the arithmetic and the frozen weights. Trained weights and optimizer state are always float32."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`. Default: a GPU if there is one."""
    fast_path: bool = True
    """Compute a prompt once for all its replies, where the model allows."""
    train_layers: Count | None = None
    """Train (or adapt) only this many top layers."""
    quantize: Literal["4bit"] | None = None
    """Hold the frozen base in NF4. Needs LoRA and the `bitsandbytes` extra."""

    algorithm: Algorithm = Algorithm.model_construct()
    kl: KL = KL.model_construct()
    critic: Critic | None = None
    sampling: Sampling = Sampling.model_construct()
    lora: Lora = Lora.model_construct()
    optimizer: Optimizer = Optimizer.model_construct()
    episodes: Episodes = Episodes.model_construct()
    judge: Judge | None = None
    eval: Eval | None = None
    checkpoint: Checkpoint = Checkpoint.model_construct()
    deadlines: Deadlines = Deadlines.model_construct()
    recovery: Recovery = Recovery.model_construct()
    user_code: UserCode = UserCode.model_construct()
    memory: Memory = Memory.model_construct()
    notify: Notify = Field(default=Notify.model_construct(), exclude=True)

    @field_validator("rewards")
    @classmethod
    def _name_apart(cls, rewards: list[Reward]) -> list[Reward]:
        named: dict[str, Reward] = {}
        for number, reward in enumerate(rewards, 1):
            name = f"{reward.title}_{number}" if reward.title in named else reward.title
            named[name] = reward.model_copy(update={"name": name})
        return list(named.values())

    @model_validator(mode="after")
    def _check(self) -> Self:
        algorithm, episodes = self.algorithm, self.prompts_per_step * self.group_size
        with_tools, own = self.tools or self.mcp or self.factories, {"judge", "agent", "environment"}
        clashes = {
            'There is no source of reward. Give rewards, such as ["rewards.py:my_reward"], or a judge': not (
                self.rewards or self.judge or self.agent or self.factories
            ),
            "an agent runs its own tools. Remove agent, or else tools, mcp and environment": self.agent and with_tools,
            "environment and environments both name the factory. Remove one": self.environment and self.environments,
            "a judge compares the replies to a prompt, so group_size must be 2 or more": self.judge
            and self.group_size == 1,
            "the names judge, agent and environment are taken. Give that reward another name": (
                (self.judge or self.multi_turn) and own & {reward.title for reward in self.rewards}
            ),
            "steps and epochs both set the run's length. Remove one": self.steps and self.epochs,
            f"{algorithm.name} compares the replies to a prompt, so group_size must be 2 or more. "
            'For single replies use algorithm "ppo" or "reinforce++"': algorithm.grouped and self.group_size == 1,
            "algorithm.resample replaces tied groups, and a group of one is always tied. Raise group_size, "
            "or set resample = 0": algorithm.resample and self.group_size == 1,
            f"algorithm.minibatches is {algorithm.minibatches}, but a step has only {episodes} episodes. "
            "Lower it, or raise prompts_per_step": algorithm.minibatches > episodes,
            "algorithm.overlong_buffer is longer than sampling.max_new_tokens. Lower it": (
                (algorithm.overlong_buffer or 0) > self.sampling.max_new_tokens
            ),
            f'{algorithm.name} has no critic. Remove the critic table, or set algorithm.name = "ppo"': (
                self.critic and algorithm.advantage != "gae"
            ),
            "4-bit weights cannot be trained. Set lora.rank above 0, or remove quantize": (
                self.quantize and not self.lora.rank
            ),
            "4-bit weights cannot be merged for sampling. Remove memory.merge": self.quantize and self.memory.merge,
            "lora.targets needs an adapter. Remove it, or set lora.rank above 0": (
                not self.lora.rank and self.lora.targets
            ),
        }
        for message, clash in clashes.items():
            if clash:
                raise ValueError(message)
        return self

    def resolved(self) -> Config:
        """Return these settings with the defaults that depend on other settings filled in."""
        lr = self.optimizer.lr if self.optimizer.lr is not None else 1e-5 if self.lora.rank else 1e-6
        critic, kl = self.critic, self.kl
        if self.algorithm.advantage == "gae":
            critic = critic or Critic()
            critic = critic.model_copy(update={"lr": critic.lr or min(10 * lr, 1e-3)})
        if "place" not in kl.model_fields_set and self.algorithm.name in ("ppo", "reinforce++", "rloo"):
            kl = KL.model_validate(kl.model_dump(exclude_unset=True) | {"place": "reward"})
        optimizer = self.optimizer.model_copy(update={"lr": lr})
        lora = self.lora.model_copy(update={"alpha": self.lora.alpha or 2.0 * self.lora.rank or None})
        return self.model_copy(update={"optimizer": optimizer, "lora": lora, "critic": critic, "kl": kl})

    @property
    def patience(self) -> Patience:
        return Patience(stall=self.deadlines.stall, startup=self.deadlines.startup, restarts=self.recovery.restarts)

    @property
    def factories(self) -> dict[str, Function]:
        """The environments by name. A lone one has none."""
        return {"": self.environment} if self.environment else self.environments

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.mcp or self.factories or self.agent)

    @property
    def reply_tokens(self) -> int:
        """About the most tokens that follow a prompt."""
        bounds, new = self.episodes, self.sampling.max_new_tokens
        most = bounds.max_turns * new + (bounds.max_turns - 1) * bounds.max_tool_chars // 4
        return min(most, bounds.max_tokens or most) if self.multi_turn else new

    @property
    def secret_variables(self) -> list[str]:
        names = [self.judge.key_env if self.judge else None]
        names += [name for server in self.mcp for name in (server.key_env, *server.headers_env.values())]
        return [name for name in names if name]

    @property
    def functions(self) -> list[Function]:
        given = [*(reward.use for reward in self.rewards), self.algorithm.advantage, self.algorithm.loss]
        given += [self.agent, *self.factories.values(), *(tool.use for tool in self.tools)]
        return [function for function in given if isinstance(function, Function)]
