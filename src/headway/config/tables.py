"""The tables of settings that every run has."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headway.config.functions import Function
from headway.config.schema import Code, Count, Device, NonNegative, Positive, Share, Table, Text, Texts, Whole, listed
from headway.errors import did_you_mean

BUILTIN_REWARDS = ("math", "format", "exact", "length", "code", "reasoning_gym")


class Reward(Table):
    """One source of reward. In `rewards`, a string or a function stands for a table with only `use` or `model`."""

    use: Code | None = None
    """`file.py:name`, `module:name`, a built-in such as `math` or `code`, or a callable."""
    model: str | None = None
    """A reward model, by hub name or folder, instead of `use`."""
    dialect: Literal["trl", "verl", "tinyzero", "swift", "openrlhf", "trlx", "trlx-metrics"] = "trl"
    """Whose calling convention the function has."""
    name: Text | None = None
    """Its name in the metrics. Default: the function's or the model's."""
    weight: float = 1.0
    """What its score is multiplied by in the total."""
    args: dict[str, Any] = {}
    """More keyword arguments for the function."""
    columns: dict[Text, Text] = {}
    """Other names under which the function gets columns, as in `{ answer = "solution" }`."""
    raw: bool = False
    """Keep special tokens such as `</think>` in the reply, and begin it with any `<think>` that the template wrote."""
    batch: Literal["sample", "group", "step"] = "group"
    """How many replies one call gets. A reward model gets the whole step."""
    split: bool = True
    """Whether a failed call may be tried sample by sample, to find the one that fails."""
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
                if use == "code":  # so that a group's programs are tested side by side
                    table.setdefault("batch", "sample")
            elif use.endswith(".py"):
                raise ValueError(f'"{use}" needs the function\'s name too, as in "{use}:my_reward"')
            elif "/" in use:
                table["model"] = table.pop("use")
            else:
                raise ValueError(
                    f'there is no built-in reward "{use}".{did_you_mean(use, BUILTIN_REWARDS)} '
                    f'Give one of {", ".join(BUILTIN_REWARDS)}, a "file.py:name", or a reward model\'s name'
                )
        if table.get("model"):
            return {"batch": "step", "workers": 1} | table
        return table

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.use is None) == (self.model is None):
            raise ValueError("give exactly one of use (a function) and model (a reward model)")
        if self.use and (self.label is not None or self.tokenizer or self.logit):
            raise ValueError("label, logit and tokenizer belong to a reward model. Pass a function's options in args")
        if self.model and self.columns:
            raise ValueError("a reward model reads no columns. Remove columns")
        if len(set(self.columns.values())) < len(self.columns):
            raise ValueError("columns gives two columns the same name. Remove one")
        is_users_function = self.use is not None and not self.use.spec.isidentifier()  # a built-in has a bare name
        if self.dialect != "trl" and not is_users_function:
            raise ValueError("dialect describes a function of your own. Remove it")
        return self

    @property
    def title(self) -> str:
        """The reward's name in metrics and messages."""
        if self.name:
            return self.name
        return self.use.name if self.use else Path(self.model or "").name


class Sampling(Table):
    """How replies are drawn. The model's own generation settings are ignored, except its EOS ids."""

    max_new_tokens: Count = 256
    """The longest reply."""
    temperature: Positive = 1.0
    """Also used for the learner's log-probs, and by default for an evaluation with several samples."""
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

    @property
    def reshapes(self) -> bool:
        """Whether tokens are drawn from something other than the model's distribution at this temperature."""
        return bool(self.top_k) or self.top_p < 1 or self.repetition_penalty != 1


ALL_LINEAR = "all-linear"


def names_experts(target: str) -> bool:
    """Return whether an entry of `lora.targets` means fused experts: all their matrices, or one of them."""
    return "experts" in target.split(".")[-2:]


class Lora(Table):
    """Low-rank adapters. If `model` is an adapter, its own shape is used instead."""

    rank: Whole = 16
    """0 trains the model's own weights."""
    alpha: Positive | None = None
    """Default: twice the rank."""
    targets: Texts = []
    """Names of the linear layers to adapt. Default, or `all-linear` as in PEFT: all of the language model's but the
    output layer. Add `experts` for a mixture's fused experts, or name one of their matrices, as `experts.down_proj`."""
    use_rslora: bool = False
    """Scale the adapter by alpha / √rank, and not by alpha / rank."""
    use_dora: bool = False
    """Also learn the magnitude of each output's weights (DoRA). vLLM cannot load that."""
    modules_to_save: Texts = []
    """Names of modules to train whole and save with the adapter, such as `lm_head`. vLLM cannot load them."""

    @field_validator("targets")
    @classmethod
    def _all_linear(cls, targets: list[str]) -> list[str]:
        return [] if targets == [ALL_LINEAR] else targets


class Optimizer(Table):
    """AdamW and its schedule."""

    lr: NonNegative | None = None
    """Default: 1e-5 with LoRA, else 1e-6."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises to `lr`."""
    warmup_share: Share = 0.0
    """Or that share of the run's steps, if it is more."""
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
    """For one call of a reward, not counting its import, and for one row of a stream."""
    tool: Positive = 60
    """For one call of a tool or a gym, and for an MCP server to connect or to list its tools."""
    judge: Positive = 120
    """For the judge to score one group. Retries count, and waits for a rate limit do not."""
    episode: Positive = 600
    """For all that an episode does outside the sampler."""
    outage: Positive = 600
    """For a server that the run depends on to come back when down, or to lift a rate limit."""
    placement: Positive = 300
    """For Ray to place the workers, and for a lost node to be replaced."""
    tracker: Positive = 120
    """For a tracker to take the newest steps, and at the end of the run to finish."""
    callback: Positive = 60
    """For one call of a Python callback. After that, training goes on without waiting for it."""
    stall: Annotated[float, Field(ge=1)] = 30
    """For one of headway's own processes to show any progress."""
    startup: Positive = 900
    """For work that cannot report progress, such as an import. Reading or writing data starts it afresh."""
    ceiling: Positive = 43_200
    """For any one piece of work, such as a download or a step's sampling, however much progress it shows."""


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
    """The most processes in the shared pool, which grows as calls queue. Default: cores (4 to 16) × (1 + max_lag)."""
    memory_gb: Positive | None = None
    """The resident memory allowed to one process and its children. Default: a quarter of the machine's."""


class Memory(Table):
    """Where to start. headway works these out, and lowers them if memory runs out; the gradient stays the same."""

    micro_batch_tokens: Count | None = None
    """Tokens in one pass of the learner."""
    sampling_rows: Count | None = None
    """The most replies decoded together."""
    cache_tokens: Count | None = None
    """Tokens that the sampler's KV cache holds. It always has room for one whole sequence."""
    activation_checkpointing: bool | None = None
    """Recompute activations instead of keeping them."""
    merge: bool | None = None
    """Sample from a second, merged copy of the weights, which is faster. `false` saves its memory."""
    reduce_once: bool | None = None
    """Sharded learners keep whole gradients, and add them up once an update instead of in every micro-batch."""
    sequence_parallel: bool = False
    """Split every micro-batch between all the learners, for sequences that one device cannot hold."""


class Features(Table):
    """The parts of the fast path. Each is used only if the load check sees it work; `false` keeps it off."""

    chunked_logits: bool = True
    """Compute log-probs a few rows at a time, so that memory never holds tokens × vocabulary."""
    fused_lora: bool = True
    """Add an adapter's product to its layer's in one operation."""
    prefix_tree: bool = True
    """Compute what a micro-batch's sequences have in common once."""
    flash_attention: bool = True
    """On a GPU, attend over a whole prefix tree in one call."""
    fused_norms: bool = True
    """Run an RMS norm as one operation."""
    cpu_kernels: bool = True
    """On a CPU with AVX2 or AVX-512, use C kernels for attention, frozen layers, norms, SwiGLU and log-probs."""
    paged_cache: bool = True
    """Sample with headway's own engine instead of transformers' `generate`."""
    left_padding: bool = True
    """Without that engine, give `generate` prompts of different lengths in one batch."""
    decode_kernel: bool = True
    """Attend to that cache with a Triton kernel on a GPU, or a C kernel on a CPU."""
    merged_weights: bool = True
    """Sample from a second copy of the weights, with the adapter merged in, where `memory.merge` allows."""
    fused_projections: bool = True
    """In that copy, compute layers that read the same input, such as query, key and value, as one product."""
    cuda_graphs: bool = True
    """On a GPU, replay a decoding step as one launch."""


class Notify(Table):
    """Who is told when a run gives up. Neither setting is written to the run folder."""

    webhook: Annotated[str, Field(pattern=r"^https?://")] | None = None
    """A URL that gets a JSON object with `text`, `run` and `exit_code`. It suits Slack and Discord as it is."""
    command: Texts = []
    """A program and its arguments. It gets the same JSON on standard input."""
