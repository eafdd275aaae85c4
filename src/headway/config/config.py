"""The one schema behind the TOML keys, the dotted flags, the keyword arguments and the reference page."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headway.algorithms import registry
from headway.config import chat_template as templates
from headway.config import reasoning_gym
from headway.config.agents import PYTHON_TOOL, Episodes, Gym, Judge, Mcp, Tool
from headway.config.algorithm import KL, Algorithm, Critic
from headway.config.curriculum import Curriculum
from headway.config.data import Data
from headway.config.evaluation import Eval
from headway.config.functions import Function
from headway.config.images import Images
from headway.config.sandbox import Sandbox
from headway.config.scale import Cluster, Sampler
from headway.config.schema import Code, Count, Device, Encoding, Positive, Table, Text, Whole, listed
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
from headway.events import Patience


class Config(Table):
    """Required are `model`, `data`, and something to learn from: a source of reward, a `teacher`, or `sft`'s rows."""

    model: Text
    """A hub name or a folder: a causal language model, a LoRA adapter to train on, or a finished run."""
    data: Data
    """A file, glob, saved data set or `hf:name`; a list or weighted table of these; rows, a Dataset or a stream."""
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
    """Your own function that plays an episode, through an endpoint that speaks OpenAI's and Anthropic's APIs."""
    gym: Gym | None = None
    """Makes a text game or a simulated user, with `reset` and `step`. Or the URL of an OpenEnv server."""
    trackers: Annotated[list[Tracker], BeforeValidator(listed)] = []
    """Where metrics and sample replies also go: `wandb`, `tensorboard`, `swanlab` or `mlflow`."""
    out: Path = Path("runs/run")
    """The run folder. Default: `runs/` and the name of the settings file or script."""
    fork: Text | None = None
    """Start from a step of another run, as in `runs/a@12`. Its settings are the defaults."""
    steps: Count | None = None
    """Rounds of sampling. Default: one epoch."""
    epochs: Positive | None = None
    """Instead of `steps`: as many steps as take this many passes over the data."""
    prompts_per_step: Count = 8
    """Prompts in one step."""
    group_size: Count = 8
    """Replies to each prompt. `sft` has one: the row's own."""
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Decides the data order, the adapter's start and every sampled token."""
    max_lag: Whole = 0
    """Let a step learn from weights up to this many steps old, so that a slow group need not hold it up."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    prompt_column: Text = "prompt"
    """The column that holds text or chat messages."""
    completion_column: Text = "completion"
    """For `sft`: the column that holds the reply to learn. Rows without it need `messages`."""
    data_dialect: Literal["plain", "swift", "tinyzero"] = "plain"
    """Whose row shape the data has. TRL's, verl's and trlX's are `plain`."""
    data_encoding: Encoding | None = None
    """The encoding of the text files in `data` and `eval.data`, such as `cp1250`. Default: detected."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    chat: bool | None = None
    """Treat text prompts as a user's message, and apply the chat template. Default: if `system_prompt` is set."""
    chat_template: Annotated[str | None, BeforeValidator(templates.read)] = None
    """Your own chat template, as Jinja text or the path of a file. Default: the tokenizer's."""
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
    """Compute a prompt once for all its replies, where the model allows. `features` switches the other parts."""
    train_layers: Count | None = None
    """Train (or adapt) only this many top layers."""
    quantize: Literal["4bit"] | None = None
    """Hold the frozen base in NF4. Needs LoRA and the `bitsandbytes` extra."""

    algorithm: Algorithm = Algorithm.model_construct()
    curriculum: Curriculum = Curriculum.model_construct()
    kl: KL = KL.model_construct()
    critic: Critic | None = None
    teacher: Teacher | None = None
    sampling: Sampling = Sampling.model_construct()
    images: Images = Images.model_construct()
    lora: Lora = Lora.model_construct()
    optimizer: Optimizer = Optimizer.model_construct()
    cluster: Cluster = Cluster.model_construct()
    sampler: Sampler = Sampler.model_construct()
    episodes: Episodes = Episodes.model_construct()
    sandbox: Sandbox = Sandbox.model_construct()
    judge: Judge | None = None
    eval: Eval | None = None
    early_stop: EarlyStop | None = None
    checkpoint: Checkpoint = Checkpoint.model_construct()
    deadlines: Deadlines = Deadlines.model_construct()
    recovery: Recovery = Recovery.model_construct()
    user_code: UserCode = UserCode.model_construct()
    memory: Memory = Memory.model_construct()
    features: Features = Features.model_construct()
    notify: Notify = Field(default=Notify.model_construct(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _with_those_of_the_data(cls, given: object) -> object:
        return reasoning_gym.with_defaults(given) if isinstance(given, dict) else given

    @field_validator("rewards")
    @classmethod
    def _name_apart(cls, rewards: list[Reward]) -> list[Reward]:
        """Give every reward a name. One whose name is taken gets its position in the list as a suffix."""
        named: dict[str, Reward] = {}
        for number, reward in enumerate(rewards, 1):
            name = reward.title
            while name in named:
                name = f"{name}_{number}"
            named[name] = reward.model_copy(update={"name": name})
        return list(named.values())

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Refuse settings that contradict each other. Only the first clash is reported."""
        self._check_supervised()
        self._check_teacher()
        self._check_devices()
        self._check_rewards_and_tools()
        if len({tracker.name for tracker in self.trackers}) < len(self.trackers):
            raise ValueError("trackers names one tracker twice. Remove one")
        if self.steps and self.epochs:
            raise ValueError("steps and epochs both set the run's length. Remove one")
        if self.chat_template and "chat_template" in self.chat_template_args:
            raise ValueError("chat_template and chat_template_args both give the template. Remove the latter's")
        if self.early_stop and not self.eval:
            raise ValueError("early_stop watches the held-out score. Give eval.data, share or sets, or remove it")
        self._check_algorithm()
        self._check_curriculum()
        self._check_weights()
        return self

    def _check_supervised(self) -> None:
        algorithm = self.algorithm
        if not algorithm.supervised:
            return
        for_sampling = {
            "teacher": self.teacher,
            "judge": self.judge,
            "kl.coef": self.kl.coef,
            "sampler": self.sampler.name != "builtin",
            "max_lag": self.max_lag,
            "curriculum": self.curriculum.adaptive,
            "algorithm.advantage": algorithm.advantage != "group",
            "algorithm.resample": algorithm.resample,
        }
        if given := [name for name, value in for_sampling.items() if value]:
            raise ValueError(
                f"{algorithm.name} learns the data's own replies, and samples none. Remove {', '.join(given)}"
            )

    def _check_teacher(self) -> None:
        if not self.teacher:
            return
        if self.teacher.url and self.sampling.temperature != 1:
            raise ValueError(
                "a vLLM server gives the teacher's log-probs only at temperature 1. Remove sampling.temperature, "
                "or give teacher.model without a url"
            )
        if self.cluster.ray and not self.teacher.url:
            raise ValueError("on Ray, run the teacher on a vLLM server and give teacher.url")
        if self.algorithm.resample:
            raise ValueError("algorithm.resample drops tied groups, which a teacher can still teach. Set it to 0")
        if self.rewarded:
            return
        need_rewards = {
            "eval": self.eval,
            "a critic": self.algorithm.advantage == "gae",
            'kl.place = "reward"': self.kl.coef and self._kl_place == "reward",
        }
        if name := next((name for name, value in need_rewards.items() if value), None):
            raise ValueError(f"{name} needs rewards, and there is only a teacher. Give rewards, or do without it")

    def _check_devices(self) -> None:
        cluster = self.cluster
        vllm = self.sampler.name == "vllm"
        if self.max_lag and not self.algorithm.importance_cap:
            raise ValueError("max_lag learns from older weights, which importance_cap corrects for. Set that above 0")
        if self.quantize and (cluster.shard is True or cluster.offload or vllm):
            raise ValueError("4-bit weights cannot be sharded or sent to vLLM. Remove quantize")
        names_a_device = ":" in self.device or (self.critic and self.critic.device)
        if (cluster.learners or 1) > 1 and names_a_device:
            raise ValueError(
                "several learners each take a device of their own. Remove critic.device, and the number from device"
            )
        if cluster.ray and vllm and not self.sampler.urls:
            raise ValueError("on Ray, run the vLLM servers yourself and give sampler.urls")

    def _check_rewards_and_tools(self) -> None:
        if not (self.rewarded or self.teacher or self.algorithm.supervised):
            raise ValueError(
                'There is no source of reward. Give rewards, such as ["rewards.py:my_reward"], a judge or a teacher. '
                'To learn the data\'s own replies, set algorithm = "sft"'
            )
        if self.agent and (self.tools or self.mcp or self.factories):
            raise ValueError("an agent runs its own tools. Remove agent, or else tools, mcp and environment")
        if self.gym and (self.agent or self.tools or self.mcp or self.factories):
            raise ValueError("a gym answers every reply itself. Remove gym, or else agent, tools, mcp and environment")
        if self.gym and any(reward.title == "gym" for reward in self.rewards):
            raise ValueError("the name gym is taken by the game's own reward. Give yours another name")
        if self.environment and self.environments:
            raise ValueError("environment and environments both name the factory. Remove one")
        if self.judge and self.group_size == 1:
            raise ValueError("a judge compares the replies to a prompt, so group_size must be 2 or more")
        uses_reserved_name = any(reward.title in ("judge", "agent", "environment") for reward in self.rewards)
        if (self.judge or self.multi_turn) and uses_reserved_name:
            raise ValueError("the names judge, agent and environment are taken. Give that reward another name")

    def _check_algorithm(self) -> None:
        algorithm = self.algorithm
        episodes = self.prompts_per_step * (1 if algorithm.supervised else self.group_size)
        if algorithm.grouped and self.group_size == 1 and self.rewarded:
            raise ValueError(
                f"{algorithm.name} compares the replies to a prompt, so group_size must be 2 or more. "
                'For single replies use algorithm "ppo" or "reinforce++"'
            )
        if algorithm.resample and self.group_size == 1:
            raise ValueError(
                "algorithm.resample replaces tied groups, and a group of one is always tied. Raise group_size, "
                "or set resample = 0"
            )
        if algorithm.minibatches > episodes:
            raise ValueError(
                f"algorithm.minibatches is {algorithm.minibatches}, but a step has only {episodes} episodes. "
                "Lower it, or raise prompts_per_step"
            )
        if (algorithm.overlong_buffer or 0) > self.sampling.max_new_tokens:
            raise ValueError("algorithm.overlong_buffer is longer than sampling.max_new_tokens. Lower it")
        if self.critic and algorithm.advantage != "gae":
            raise ValueError(f'{algorithm.name} has no critic. Remove the critic table, or set algorithm.name = "ppo"')

    def _check_curriculum(self) -> None:
        if not self.curriculum.adaptive:
            return
        clashes = {
            "a teacher can still teach them": self.teacher,
            "a judge's scores only rank a group, so they give no pass rate": self.judge,
            f"{self.algorithm.name} learns from them too": not self.algorithm.grouped,
        }
        if why := next((why for why, applies in clashes.items() if applies), None):
            raise ValueError(f"the adaptive curriculum skips prompts whose replies tie, but {why}. Remove curriculum")

    def _check_weights(self) -> None:
        if self.quantize and not self.lora.rank:
            raise ValueError("4-bit weights cannot be trained. Set lora.rank above 0, or remove quantize")
        if self.quantize and self.memory.merge:
            raise ValueError("4-bit weights cannot be merged for sampling. Remove memory.merge")
        if not self.lora.rank and self.lora.targets:
            raise ValueError("lora.targets needs an adapter. Remove it, or set lora.rank above 0")

    def resolved(self) -> Config:
        """Return these settings with the defaults that depend on other settings filled in."""
        lr = self.optimizer.lr
        if lr is None:
            with_lora, without = (1e-4, 2e-5) if self.algorithm.supervised else (1e-5, 1e-6)
            lr = with_lora if self.lora.rank else without
        critic = self.critic
        if self.algorithm.advantage == "gae":
            critic = critic or Critic()
            critic = critic.model_copy(update={"lr": critic.lr or min(10 * lr, 1e-3)})
        kl = self.kl
        if kl.place != self._kl_place:
            kl = KL.model_validate(kl.model_dump(exclude_unset=True) | {"place": "reward"})
        optimizer = self.optimizer.model_copy(update={"lr": lr})
        alpha = self.lora.alpha
        if alpha is None and self.lora.rank:
            alpha = 2.0 * self.lora.rank
        lora = self.lora.model_copy(update={"alpha": alpha})
        filled: dict[str, Any] = {"optimizer": optimizer, "lora": lora, "critic": critic, "kl": kl}
        if self.algorithm.supervised and "group_size" not in self.model_fields_set:
            filled["group_size"] = 1
        return self.model_copy(update=filled)

    @property
    def _kl_place(self) -> str:
        given = "place" in self.kl.model_fields_set
        return self.kl.place if given else registry.presets()[self.algorithm.name].kl_place

    def with_one_learner(self) -> Config:
        """Return these settings for one learner on this machine, which also samples."""
        return self.model_copy(update={"cluster": Cluster(learners=1), "sampler": Sampler(), "max_lag": 0})

    @property
    def patience(self) -> Patience:
        """The deadlines and the restart limit under which a worker process is supervised."""
        deadlines = self.deadlines
        return Patience(
            stall=deadlines.stall, startup=deadlines.startup, restarts=self.recovery.restarts, ceiling=deadlines.ceiling
        )

    @property
    def factories(self) -> dict[str, Function]:
        """The environment factories by name. A single `environment` has the name ""."""
        return {"": self.environment} if self.environment else self.environments

    @property
    def rewarded(self) -> bool:
        """Whether anything scores an episode."""
        return bool(self.rewards or self.judge or self.agent or self.gym or self.factories)

    @property
    def learner_temperature(self) -> float:
        """The temperature of the log-probs in the loss. The data's own completions were not sampled at any."""
        return 1.0 if self.algorithm.supervised else self.sampling.temperature

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.mcp or self.factories or self.agent or self.gym)

    @property
    def own_reward_name(self) -> str:
        """What the metrics call the reward that an episode brings with it."""
        return "agent" if self.agent else "gym" if self.gym else "environment"

    @property
    def runs_the_models_code(self) -> bool:
        """Whether anything may need the sandbox."""
        specs = {function.spec for function in self.functions}
        return bool(specs & {"code", PYTHON_TOOL, reasoning_gym.REWARD})

    @property
    def sampler_renormalises(self) -> bool:
        """Whether the sampler's log-probs are from after top-p and its like. vLLM has no other way to temper them."""
        return self.sampler.name == "vllm" and self.sampling.temperature != 1 and self.sampling.reshapes

    @property
    def screening_replies(self) -> int:
        """How many replies a doubtful prompt is tried with, or 0 if no prompt is screened.

        An agent or an environment may begin each episode otherwise, and then two parts would not make one group.
        """
        settings = self.curriculum
        possible = settings.screen < self.group_size and not (self.agent or self.gym or self.factories)
        return settings.screen if settings.adaptive and possible else 0

    @property
    def reply_tokens(self) -> int:
        """An estimate of the most tokens that follow a prompt, over all turns and tool results."""
        per_turn = self.sampling.max_new_tokens
        if not self.multi_turn:
            return per_turn
        bounds = self.episodes
        tool_tokens = (bounds.max_turns - 1) * bounds.max_tool_chars // 4  # at about 4 characters a token
        most = bounds.max_turns * per_turn + tool_tokens
        return min(most, bounds.max_tokens or most)

    @property
    def secret_variables(self) -> list[str]:
        """The names of the environment variables from which these settings take keys and headers."""
        names = [self.judge.key_env if self.judge else None, self.sampler.key_env]
        names.append(self.teacher.key_env if self.teacher else None)
        names += [name for server in self.mcp for name in (server.key_env, *server.headers_env.values())]
        return [name for name in names if name]

    @property
    def functions(self) -> list[Function]:
        """Every function that the settings name: rewards, advantage, loss, agent, gym, environments and tools."""
        given = [*(reward.use for reward in self.rewards), self.algorithm.advantage, self.algorithm.loss]
        given += [self.agent, self.gym, *self.factories.values(), *(tool.use for tool in self.tools)]
        return [function for function in given if isinstance(function, Function)]
