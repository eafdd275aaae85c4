"""For every setting, another value than the default, and what must hold for that value to matter."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import kit


@dataclass(frozen=True)
class Case:
    """needs: the settings without which this one is idle. Given alone, it must then be warned of or refused.

    when: the circumstances in which it shows, such as a reward that fails.
    exits: the exit code that the value brings about.
    shown_by: a test that shows its effect, if that takes real processes, a GPU or a cluster.
    """

    value: object
    needs: dict = field(default_factory=dict)
    when: dict = field(default_factory=dict)
    exits: int = 0
    shown_by: str = ""


def reward(name, **more):
    return {"rewards": [{"use": f"parts.py:{name}", **more}]}


def algorithm(name="grpo", **parts):
    return {"algorithm": {"name": name, **parts}}


PARTS = '''
import os, time

def note(text):
    with open("notes", "a") as file: print(text, file=file)

def low(completion_ids, scale=1, **_): return [scale * sum(n < 68 for n in ids) / len(ids) for ids in completion_ids]
def high(completion_ids): return [sum(ids) % 7 for ids in completion_ids]
def letters(completions): return [len(str(completion)) % 7 for completion in completions]
def column(completion_ids, k=None): return [x + (k is None) for x in low(completion_ids)]
def either(completion_ids=None, solution_str=None, **_): return 0.5 if solution_str else low(completion_ids)
def sizes(completion_ids): return [x + len(completion_ids) for x in low(completion_ids)]
def tied(completion_ids, n): return low(completion_ids) if n[0] % 2 else [1] * len(n)
def fails(completion_ids, n): return low(completion_ids) if n[0] % 2 else 1 / 0
def fails_together(completion_ids, n): return low(completion_ids) if len(n) == 1 else 1 / 0
def slow(completion_ids, n): return time.sleep(n[0] == 1) or low(completion_ids)
def large(completion_ids, n): return (b"x" * (n[0] == 1) * 2**29, time.sleep(2 * (n[0] == 1))) and low(completion_ids)
def device(completion_ids): return [x + ("CUDA_VISIBLE_DEVICES" in os.environ) for x in low(completion_ids)]

def crowded(completion_ids):
    # The first call waits for company, since a second process can be slow to start.
    deadline = time.monotonic() + 10 * (not os.path.exists("began"))
    for name in (mine := f"busy-{os.getpid()}", "began"): open(name, "w").close()
    if sum(name.startswith("busy-") for name in os.listdir()) > 1: note("not alone")
    while time.monotonic() < deadline and not os.path.exists("notes"): time.sleep(0.02)
    os.remove(mine)
    return low(completion_ids)

def add(a: int, b: int) -> str:
    """Add."""
    return f"{a + b}, or so they say. " * 20

def dawdle(a: int, b: int) -> str:
    """Add."""
    time.sleep(1)
    return "3"

def once(a: int, b: int) -> str:
    """Add."""
    if not os.path.exists("notes"):
        note("lost")
        os._exit(1)
    return "3"

def together(a: int, b: int) -> str:
    """Add."""
    return str(crowded([[1]]))

class Room:
    def reset(self, **_): return " in a room"

def agent(task, base_url, api_key):
    import httpx
    note(base_url.rpartition(":")[0])
    body = {"messages": [{"role": "user", "content": task["prompt"]}]}
    headers = {"Authorization": f"Bearer {api_key}"}
    httpx.post(f"{base_url}/chat/completions", json=body, headers=headers, trust_env=False).raise_for_status()
'''
MCP_SERVER = [sys.executable, str(Path(kit.__file__).with_name("mcp_server.py"))]

CALLER = {"model": "caller", "episodes": {"max_turns": 2, "concurrency": 1}, "steps": 1, **reward("letters")}
TOOLS = {"tools": [{"use": "parts.py:add"}]}
MCP = {"mcp": [{"command": MCP_SERVER}]}
MCP_URL = {"mcp": [{"url": "$MCP"}]}
JUDGE = {"judge": {"url": "$JUDGE", "model": "wise", "key_env": "PASS_PHRASE"}}
HELD_OUT = {"eval": {"data": "data.jsonl"}}
CLASSIFIER = {"rewards": [{"model": "classifier", "label": "good"}]}
FOUR_UPDATES = algorithm(epochs=2, minibatches=2)
PPO = algorithm("ppo")
KL = {"kl": {"coef": 0.5}}
TEACHER = {"teacher": {"model": "other"}}
VLLM = {"sampler": {"name": "vllm"}}
SHARDS = {"cluster": {"learners": 2, "shard": True}}
RAY = {"cluster": {"ray": "auto", "learners": 2}}
WANDB = {"trackers": [{"name": "wandb"}]}
FAILING = reward("fails") | {"prompts_per_step": 4, "shuffle": False}
IN_ORDER = {"shuffle": False, "steps": 1, "group_size": 2}
TWO_ROWS = {"data": "two.jsonl"}
LONG = {"data": "long.jsonl"}

_LAYOUTS = "distributed/test_learners.py::test_any_number_of_learners_gives_the_same_run"
_PLACES = "learner/test_placing.py::test_each_gets_its_own_gpus"
_TRACKERS = "trackers/test_trackers.py::test_each_tracker_gets_every_step_once_and_samples_in_one_run_across_a_resume"
_OWN_VLLM = "inference/test_vllm_sampler.py::test_adapters_reach_every_replica_and_a_lost_ones_requests_go_to_another"
_USERS_VLLM = (
    "inference/test_vllm_sampler.py::test_a_users_server_gets_its_key_few_requests_at_once_and_time_to_come_back"
)
_NOTIFY = "drills/test_user_code.py::test_when_most_calls_fail_it_gives_up_tells_someone_and_resumes_once_fixed"
_SHARED, _CODE = "agents/test_shared_processes.py", "rewards/test_code.py"
CODE = {"rewards": ["code"]}
_LAG = "controller/test_lag.py"
_CHOICES = "controller/test_curriculum.py::test_a_prompt_is_sampled_as_often_as_it_may_teach"
ADAPTIVE = {"curriculum": {"name": "adaptive"}}
_SUPERVISED = "controller/test_warm_up.py::test_a_warm_up_learns_its_rows_and_is_the_next_runs_model"
_SERVED_TEACHER = "controller/test_teachers.py::test_a_server_teaches_the_same_and_its_outage_is_waited_out"
_OWN_PROCESSES = "drills/test_own_processes.py::"
_PLACEMENT = "runtime/test_ray.py::test_placement_fails_with_its_numbers_and_a_crash_leaves_the_cluster_clean"

CASES = {
    "model": Case("other"),
    "data": Case("long.jsonl"),
    "environment": Case("parts.py:Room", when=CALLER),
    "environments": Case({"room": "parts.py:Room"}, when=CALLER),
    "agent": Case("parts.py:agent"),
    "gym": Case("parts.py:Game", shown_by="agents/test_gym.py::test_a_game_sees_each_answer_and_its_rewards_add_up"),
    "out": Case("elsewhere"),
    "fork": Case(
        "run@3",
        shown_by="controller/test_forks.py::test_the_critic_the_reference_and_the_adaptive_kl_come_along",
    ),
    "steps": Case(3),
    "epochs": Case(0.2, when={"steps": None}),
    "prompts_per_step": Case(3),
    "group_size": Case(3),
    "seed": Case(1),
    "max_lag": Case(1, shown_by=f"{_LAG}::test_a_slow_group_carries_over_and_a_restart_skips_no_prompt"),
    "algorithm.importance_band": Case(
        [0.9, 1.1], {"max_lag": 1}, shown_by=f"{_LAG}::test_tokens_outside_the_band_are_masked_and_counted"
    ),
    "curriculum.name": Case("adaptive", when=reward("tied")),
    "curriculum.screen": Case(2, ADAPTIVE, when=reward("tied")),
    "curriculum.explore": Case(1.0, ADAPTIVE, shown_by=_CHOICES),
    "curriculum.solved_at": Case(0.5, ADAPTIVE, shown_by=_CHOICES),
    "shuffle": Case(False),
    "prompt_column": Case("question"),
    "completion_column": Case("question", algorithm("sft"), shown_by=_SUPERVISED),
    "data_dialect": Case("swift"),
    "data_encoding": Case("cp1251", when={"data": "cp1250.csv"}),
    "system_prompt": Case("Be brief."),
    "chat": Case(True),
    "chat_template": Case("Mine: {% for m in messages %}{{ m.content }}{% endfor %}", when={"chat": True}),
    "chat_template_args": Case({"mood": "calm"}, when={"chat": True, "tokenizer": "other"}),
    "max_prompt_tokens": Case(20, when=LONG),
    "long_prompts": Case("truncate", when=LONG | {"max_prompt_tokens": 20}),
    "tokenizer": Case("other", when={"chat": True}),
    "trust_remote_code": Case(True, when={"model": "custom"}),
    "dtype": Case("bfloat16"),
    "device": Case("cuda:7", exits=2),
    "fast_path": Case(False),
    "train_layers": Case(1),
    "quantize": Case("4bit"),
    "rewards.use": Case("parts.py:high"),
    "rewards.model": Case("other-classifier", when=CLASSIFIER),
    "rewards.dialect": Case("verl", when=reward("either")),
    "rewards.name": Case("few"),
    "rewards.weight": Case(3.0),
    "rewards.args": Case({"scale": 2}),
    "rewards.columns": Case({"n": "k"}, when=reward("column")),
    "rewards.raw": Case(True, when=reward("letters") | {"model": "special"}),
    "rewards.batch": Case("step", when=reward("sizes")),
    "rewards.split": Case(False, when=reward("fails_together", batch="step"), exits=3),
    "rewards.workers": Case(1, when=reward("crowded") | TWO_ROWS | IN_ORDER),
    "rewards.device": Case("cpu", when=reward("device")),
    "rewards.tokenizer": Case("other", CLASSIFIER, when={"data": "chats.jsonl"}),
    "rewards.label": Case("bad", CLASSIFIER),
    "rewards.logit": Case(True, CLASSIFIER),
    "rewards.batch_size": Case(1, CLASSIFIER, shown_by="rewards/test_reward_model.py::test_batch_size_bounds_a_pass"),
    "tools.use": Case("parts.py:add", when=CALLER),
    "tools.retry": Case(True, {"tools": [{"use": "tools.py:add"}]}, when=CALLER),
    "mcp.command": Case(MCP_SERVER, when=CALLER),
    "mcp.url": Case("$MCP", when=CALLER, exits=2),  # it is reached, and wants a key
    "mcp.cwd": Case("caller", MCP, when=CALLER),
    "mcp.pass_env": Case(["PASS_PHRASE"], MCP, when=CALLER),
    "mcp.key_env": Case("PASS_PHRASE", MCP_URL, when=CALLER),
    "mcp.headers_env": Case({"Authorization": "WHOLE_HEADER"}, MCP_URL, when=CALLER),
    "mcp.only": Case(["add"], MCP, when=CALLER),
    "mcp.retry": Case(True, MCP, shown_by="drills/test_remotes.py::test_a_lost_call_is_made_again_only_if_allowed"),
    "mcp.session": Case("episode", MCP, shown_by="agents/test_mcp.py::test_each_episode_can_have_a_session_of_its_own"),
    "trackers.name": Case("tensorboard", shown_by=_TRACKERS),
    "trackers.project": Case("p", WANDB, shown_by=_TRACKERS),
    "trackers.entity": Case("e", WANDB, shown_by=_TRACKERS),
    "trackers.run_name": Case("r", WANDB, shown_by=_TRACKERS),
    "trackers.offline": Case(True, WANDB, shown_by=_TRACKERS),
    "trackers.samples_every": Case(0, WANDB, shown_by=_TRACKERS),
    "algorithm.name": Case("rloo"),
    "algorithm.advantage": Case("returns"),
    "algorithm.scale": Case("group"),
    "algorithm.whiten": Case(True),
    "algorithm.gamma": Case(0.5, PPO),
    "algorithm.lam": Case(0.5, PPO),
    "algorithm.loss": Case("cispo", when=FOUR_UPDATES),
    "algorithm.ratio": Case("sequence", when=FOUR_UPDATES),
    "algorithm.aggregation": Case("constant", when={"sampling": {"eos_token_ids": list(range(3, 60))}}),
    "algorithm.clip_low": Case(0.01, FOUR_UPDATES),
    "algorithm.clip_high": Case(0.01, FOUR_UPDATES),
    "algorithm.dual_clip": Case(1.01, FOUR_UPDATES),
    "algorithm.cispo_cap": Case(1.01, algorithm(loss="cispo", epochs=2, minibatches=2)),
    "algorithm.importance_cap": Case(0.0),
    "algorithm.entropy_bonus": Case(0.1),
    "algorithm.epochs": Case(2),
    "algorithm.minibatches": Case(2),
    "algorithm.resample": Case(3, when=reward("tied") | {"shuffle": False}),
    "algorithm.overlong_filter": Case(True),
    "algorithm.overlong_penalty": Case(1.0),
    "algorithm.overlong_buffer": Case(
        8, algorithm(overlong_penalty=1.0), when={"sampling": {"eos_token_ids": list(range(3, 60))}}
    ),
    "algorithm.reward_clip": Case(0.1),
    "algorithm.reward_scale": Case(4.0),
    "kl.coef": Case(0.5),
    "kl.place": Case("reward", KL),
    "kl.estimator": Case("k2", KL),
    "kl.bias_correction": Case(True, KL),
    "kl.target": Case(0.1, KL),
    "kl.horizon": Case(10, {"kl": {"coef": 0.5, "target": 0.1}}),
    "critic.model": Case("other", PPO),
    "critic.device": Case("cuda:7", PPO | {"critic": {"model": "other"}}, exits=2),
    "critic.lr": Case(0.1, PPO),
    "critic.warmup_steps": Case(4, PPO),
    "critic.head_start": Case(1, PPO),
    "critic.weight": Case(0.1, PPO),
    "critic.clip": Case(0.001, algorithm("ppo", epochs=3)),
    "teacher.model": Case("other"),
    "teacher.url": Case("http://127.0.0.1:9", shown_by=_SERVED_TEACHER),
    "teacher.weight": Case(3.0, TEACHER),
    "teacher.device": Case("cuda:7", TEACHER, exits=2),
    "teacher.key_env": Case("PASS_PHRASE", {"teacher": {"url": "http://127.0.0.1:9"}}, shown_by=_SERVED_TEACHER),
    "teacher.concurrency": Case(1, {"teacher": {"url": "http://127.0.0.1:9"}}, shown_by=_SERVED_TEACHER),
    "sampling.max_new_tokens": Case(5),
    "sampling.temperature": Case(0.5),
    "sampling.top_p": Case(0.5),
    "sampling.top_k": Case(3),
    "sampling.repetition_penalty": Case(50.0, when={"sampling": {"max_new_tokens": 24}}),
    "sampling.stop": Case([*"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"]),
    "sampling.eos_token_ids": Case(list(range(3, 130))),
    "images.processor": Case(
        {"do_image_splitting": False},
        shown_by="inference/test_vllm_sampler.py::test_pictures_and_their_options_reach_the_server",
    ),
    "images.urls": Case(True, shown_by="controller/test_picture_runs.py::test_a_url_is_downloaded_only_if_allowed"),
    "images.train_encoder": Case(True, shown_by="models/test_families.py::test_the_vision_tower_trains_only_if_asked"),
    "lora.rank": Case(2),
    "lora.alpha": Case(4.0),
    "lora.targets": Case(["q_proj"]),
    "lora.use_rslora": Case(True),
    "lora.use_dora": Case(True),
    "lora.modules_to_save": Case(["lm_head"]),
    "optimizer.lr": Case(0.1),
    "optimizer.schedule": Case("linear"),
    "optimizer.warmup_steps": Case(4),
    "optimizer.warmup_share": Case(0.9),
    "optimizer.final_lr_share": Case(0.5, {"optimizer": {"schedule": "linear"}}),
    "optimizer.betas": Case([0.5, 0.5]),
    "optimizer.eps": Case(0.1),
    "optimizer.weight_decay": Case(0.5),
    "optimizer.max_grad_norm": Case(0.001),
    "cluster.learners": Case(2, shown_by=_LAYOUTS),
    "cluster.shard": Case(True, {"cluster": {"learners": 2}}, shown_by=_LAYOUTS),
    "cluster.offload": Case(True, SHARDS, shown_by=_LAYOUTS),
    "cluster.ray": Case("auto", shown_by=_PLACEMENT),
    "cluster.min_learners": Case(2, RAY, shown_by="runtime/test_ray.py::test_too_few_learners_end_the_run"),
    "sampler.name": Case("vllm", shown_by=_OWN_VLLM),
    "sampler.urls": Case(["http://127.0.0.1:9"], VLLM, shown_by=_USERS_VLLM),
    "sampler.key_env": Case(
        "PASS_PHRASE", {"sampler": {"name": "vllm", "urls": ["http://127.0.0.1:9"]}}, shown_by=_USERS_VLLM
    ),
    "sampler.replicas": Case(2, VLLM, shown_by=_OWN_VLLM),
    "sampler.tensor_parallel": Case(2, VLLM, shown_by=_PLACES),
    "sampler.gpus": Case([1], VLLM, shown_by=_PLACES),
    "sampler.command": Case(["x"], VLLM, shown_by="inference/test_vllm_sampler.py::test_a_missing_server_is_bad_input"),
    "sampler.args": Case(
        ["--x"], VLLM, shown_by="inference/test_vllm_sampler.py::test_a_servers_context_is_read_and_named"
    ),
    "sampler.concurrency": Case(1, VLLM, shown_by=_USERS_VLLM),
    "episodes.max_turns": Case(1, TOOLS, when=CALLER),
    "episodes.max_tokens": Case(900, TOOLS, when=CALLER),
    "episodes.max_tool_chars": Case(100, TOOLS, when=CALLER),
    "episodes.concurrency": Case(2, {"tools": [{"use": "crowded.py:add"}]}, when=CALLER | TWO_ROWS | IN_ORDER),
    "episodes.tool_format": Case("prompted", TOOLS, when=CALLER | {"tokenizer": "native"}),
    "episodes.host": Case("127.0.0.2", {"agent": "parts.py:agent"}),
    "episodes.per_process": Case(
        4, {"agent": "parts.py:agent"}, shown_by=f"{_SHARED}::test_an_episode_that_fails_costs_only_itself"
    ),
    "episodes.bad_reply_score": Case(
        -7, {"agent": "parts.py:agent"}, shown_by="agents/test_endpoint.py::test_bad_reply_score_is_the_users_to_choose"
    ),
    "sandbox.name": Case("none", CODE, shown_by=f"{_CODE}::test_it_cannot_reach_a_server_on_loopback"),
    "sandbox.seconds": Case(3, CODE, shown_by=f"{_CODE}::test_nothing_outlives_it"),
    "sandbox.memory_gb": Case(0.25, CODE, shown_by=f"{_CODE}::test_it_is_ended_at_each_limit"),
    "sandbox.processes": Case(6, CODE, shown_by=f"{_CODE}::test_it_is_ended_at_each_limit"),
    "sandbox.output_kb": Case(4, CODE, shown_by=f"{_CODE}::test_it_is_ended_at_each_limit"),
    "judge.url": Case("http://127.0.0.1:9/v1", JUDGE, exits=2),
    "judge.model": Case("unknown", JUDGE, exits=2),
    "judge.rubric": Case("Rhyme.", JUDGE),
    "judge.key_env": Case("WHOLE_HEADER", JUDGE, exits=2),
    "judge.weight": Case(2.0, JUDGE, when={"model": "caller"}),
    "judge.concurrency": Case(1, JUDGE),
    "judge.max_chars": Case(1000, JUDGE, when={"sampling": {"max_new_tokens": 400}, "steps": 1}),
    "judge.images": Case(
        False, JUDGE, shown_by="rewards/test_judge_pictures.py::test_a_judge_can_be_sent_only_the_text"
    ),
    "judge.args": Case({"temperature": 0.3}, JUDGE),
    "eval.data": Case("long.jsonl"),
    "eval.share": Case(0.3),
    "eval.every": Case(1, HELD_OUT),
    "eval.limit": Case(2, HELD_OUT),
    "eval.sets": Case({"few": "two.jsonl"}),
    "eval.samples": Case(2, HELD_OUT),
    "eval.temperature": Case(0.7, HELD_OUT),
    "eval.by": Case("n", HELD_OUT),
    "eval.solved_at": Case(0.1, HELD_OUT),
    "early_stop.patience": Case(
        2,
        {"eval": {"share": 0.2}},
        shown_by="api/test_early_stop.py::"
        "test_a_run_stops_says_how_to_export_its_best_and_goes_on_only_with_more_patience",
    ),
    "deadlines.callback": Case(
        1, shown_by="api/test_callbacks.py::test_callbacks_that_raise_or_hang_are_named_and_cost_no_step"
    ),
    "checkpoint.keep": Case(1, when={"checkpoint": {"every": 1}}),
    "checkpoint.every": Case(1),
    "checkpoint.longest_interval": Case(0.001, when={"checkpoint": {"every": 9}}),
    "checkpoint.journal_gb": Case(1e-6, when={"checkpoint": {"every": 1, "keep": 1}, "steps": 3}),
    "deadlines.reward": Case(0.3, when=reward("slow") | IN_ORDER),
    "deadlines.tool": Case(0.5, {"tools": [{"use": "slow.py:add"}]}, when=CALLER | TWO_ROWS | IN_ORDER, exits=3),
    "deadlines.judge": Case(2, JUDGE, shown_by="drills/test_remotes.py::test_a_judges_outage_is_waited_out"),
    "deadlines.episode": Case(0.5, {"tools": [{"use": "slow.py:add"}]}, when=CALLER | TWO_ROWS | IN_ORDER, exits=3),
    "deadlines.outage": Case(3, shown_by="drills/test_remotes.py::test_a_long_outage_exits_3_and_the_run_resumes"),
    "deadlines.placement": Case(5, RAY, shown_by=_PLACEMENT),
    "deadlines.tracker": Case(
        5,
        WANDB,
        shown_by="trackers/test_trackers.py::test_a_tracker_that_hangs_or_dies_holds_nothing_up_and_is_caught_up_later",
    ),
    "deadlines.stall": Case(4, shown_by=f"{_OWN_PROCESSES}test_a_learner_that_spins_is_caught_with_its_stack"),
    "deadlines.startup": Case(20, shown_by="drills/test_user_code.py::test_an_import_that_never_ends"),
    "deadlines.ceiling": Case(
        2000, shown_by=f"{_OWN_PROCESSES}test_work_that_shows_progress_for_ever_meets_the_ceiling"
    ),
    "recovery.restarts": Case(1, shown_by=f"{_OWN_PROCESSES}test_restarts_that_bring_no_new_step_are_bounded"),
    "recovery.patience": Case(1, when=FAILING | {"recovery": {"max_failed": 0.1}}, exits=3),
    "recovery.max_failed": Case(0.1, when=FAILING, exits=3),
    "recovery.failed_score": Case(-1.0, when=FAILING),
    "user_code.workers": Case(1, when=reward("crowded") | TWO_ROWS | IN_ORDER),
    "user_code.memory_gb": Case(0.3, when=reward("large") | IN_ORDER),
    "memory.micro_batch_tokens": Case(30),
    "memory.sampling_rows": Case(1),
    "memory.cache_tokens": Case(64),
    "memory.activation_checkpointing": Case(True),
    "memory.merge": Case(False),
    "memory.reduce_once": Case(
        False, SHARDS, shown_by="gpu/test_runs.py::test_fsdp_gathers_in_bfloat16_and_reduces_once_an_update"
    ),
    "memory.sequence_parallel": Case(
        True, SHARDS, shown_by="distributed/test_learners.py::test_sequence_parallel_gradients_are_the_plain_ones"
    ),
    "features.chunked_logits": Case(False),
    "features.fused_lora": Case(False, when={"model": "adapter"}),
    "features.prefix_tree": Case(False),
    "features.flash_attention": Case(
        False, shown_by="gpu/test_learner.py::test_without_flash_attention_long_branches_need_no_square_mask"
    ),
    "features.fused_norms": Case(False),
    "features.cpu_kernels": Case(False, shown_by="models/test_learning_kernels.py::test_the_gradient_is_torchs"),
    "features.paged_cache": Case(False),
    "features.left_padding": Case(False, when={"fast_path": False}),
    "features.decode_kernel": Case(False, when={"model": "wide"}),
    "features.merged_weights": Case(False),
    "features.fused_projections": Case(False),
    "features.cuda_graphs": Case(False, shown_by="gpu/test_decoding.py::test_graphs_can_be_switched_off"),
    "notify.webhook": Case("http://127.0.0.1:9", shown_by=_NOTIFY),
    "notify.command": Case(["true"], shown_by=_NOTIFY),
}
