"""How many learners there are, and on which devices."""

from __future__ import annotations

from pathlib import Path

from headway.core import machine
from headway.core.config import Config
from headway.core.errors import InputError
from headway.runtime.launcher import Launcher, LocalLauncher
from headway.runtime.reporter import Reporter


def local_devices(config: Config) -> list[str]:
    """Return a device for each learner on this machine. Raises InputError."""
    wanted, gpus = config.cluster.learners, range(len(machine.gpus()))
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return ["cpu"] * (wanted or 1)
    if ":" in config.device or (config.critic and config.critic.device):
        return [config.device]
    taken = {reward.device for reward in config.rewards} | {f"cuda:{number}" for number in config.sampler.gpus}
    free = [f"cuda:{number}" for number in gpus if f"cuda:{number}" not in taken]
    if (wanted or 1) > max(len(free), 1):
        raise InputError(
            f"{wanted} learners need {wanted} GPUs, and this machine has {len(gpus)}, of which {len(free)} are not "
            "given to a reward or the sampler. Lower cluster.learners, or use cluster.ray."
        )
    return free[:wanted] or [config.device]


def launcher_for(config: Config, folder: Path | None, reporter: Reporter) -> Launcher:
    if not config.cluster.ray:
        return LocalLauncher(len(local_devices(config)))
    from headway.runtime.ray_launcher import RayLauncher

    return RayLauncher(config, folder, reporter)
