"""How many learners there are, and on which devices."""

from __future__ import annotations

from pathlib import Path

from headway.config.config import Config
from headway.errors import InputError
from headway.runtime.launch.launcher import Launcher, LocalLauncher
from headway.runtime.reporter import Reporter
from headway.utils import machine


def local_devices(config: Config) -> list[str]:
    """Return a device for each learner on this machine. Raises InputError."""
    wanted = config.cluster.learners
    gpus = range(len(machine.gpus()))
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return ["cpu"] * (wanted or 1)
    if ":" in config.device:
        return [config.device]
    for_sampler = {f"cuda:{number}" for number in config.sampler.gpus}
    named = [reward.device for reward in config.rewards] + [config.teacher.device if config.teacher else None]
    for_rewards = {"cuda:0" if device == "cuda" else device for device in named}
    shareable = [f"cuda:{number}" for number in gpus if f"cuda:{number}" not in for_sampler]
    free = [device for device in shareable if device not in for_rewards]
    if config.critic and config.critic.device:
        wanted = 1
    if (wanted or 1) > max(len(free), 1):
        raise InputError(
            f"{wanted} learners need {wanted} GPUs, and this machine has {len(gpus)}, of which {len(free)} are not "
            "given to a reward, the teacher or the sampler. Lower cluster.learners, or use cluster.ray."
        )
    if free:
        return free[:wanted]
    if shareable:  # the learner shares a GPU with a reward model
        return shareable[:1]
    return [config.device]


def first_device(config: Config) -> str:
    """Return the first learner's device, where reward models with no device of their own also go."""
    return config.device if config.cluster.ray else local_devices(config)[0]


def vllm_gpus(config: Config) -> list[list[str]]:
    """Return the GPUs of each vLLM server that headway starts, as CUDA_VISIBLE_DEVICES names them."""
    settings = config.sampler
    names = machine.gpus()
    learners = [int(device.partition(":")[2] or 0) for device in local_devices(config) if device != "cpu"]
    numbers = settings.gpus or learners
    width = settings.tensor_parallel
    replicas = max(1, len(numbers) // width) if settings.replicas == "auto" else settings.replicas
    if not (names or settings.gpus):
        return [[] for _ in range(replicas)]
    needed = replicas * width
    others = [number for number in range(max(len(names), needed)) if number not in numbers]
    numbers = [*numbers, *others][:needed]
    if max(numbers) >= len(names):
        raise InputError(f"The vLLM servers need GPU {max(numbers)}, and there are {len(names)}.")
    chosen = [names[number] for number in numbers]
    return [chosen[start : start + width] for start in range(0, len(chosen), width)]


def launcher_for(config: Config, folder: Path | None, reporter: Reporter) -> Launcher:
    if not config.cluster.ray:
        return LocalLauncher(len(local_devices(config)))
    from headway.runtime.launch.ray_launcher import RayLauncher

    return RayLauncher(config, folder, reporter)
