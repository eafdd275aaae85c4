"""Start a vLLM server as a supervised process."""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
import socket
import sys
from pathlib import Path

from headway.core import machine
from headway.core.config import Config
from headway.core.errors import InputError
from headway.core.events import Pulse
from headway.core.progress import Pace
from headway.core.sources import Sources
from headway.runtime.channel import Channel
from headway.runtime.child import Child
from headway.runtime.launcher import LOOPBACK
from headway.runtime.supervised import Launch

_COMMAND = "HEADWAY_COMMAND"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that vLLM takes


def main(connection: socket.socket) -> None:
    """Become the server. It keeps the channel open, unread, for as long as it lives."""
    Channel(connection).send(Pulse("serving", Pace.PATIENT))
    connection.set_inheritable(True)
    command = json.loads(os.environ.pop(_COMMAND))
    os.execv(command[0], command)


class Starter:
    def __init__(self, config: Config, sources: Sources, folder: Path, lora_rank: int) -> None:
        settings, self._config, self._folder = config.sampler, config, folder
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        if (program := shutil.which(settings.command[0], path=path)) is None:
            raise InputError(f'The sampler "vllm" needs {settings.command[0]}. Install it with `pip install vllm`.')
        gpus, needed = machine.gpus(), settings.replicas * settings.tensor_parallel
        if (gpus or settings.gpus) and max([needed - 1, *settings.gpus]) >= len(gpus):
            raise InputError(
                f"The vLLM servers need GPU {max([needed - 1, *settings.gpus])}, and there are {len(gpus)}."
            )
        self._gpus, self.sleeps = [gpus[n] for n in settings.gpus] or gpus, bool(gpus) and not settings.gpus
        if self.sleeps and config.max_lag:
            raise InputError("With max_lag, sampling and learning overlap. Give vLLM its own GPUs in sampler.gpus.")
        model, tokenizer = sources.policy.root, sources.tokenizer
        flags = {
            "model": model.name,
            "revision": model.revision,
            "tokenizer": tokenizer.name,
            "tokenizer-revision": tokenizer.revision,
            "host": LOOPBACK,
            "dtype": config.dtype,
            "tensor-parallel-size": settings.tensor_parallel,
            "generation-config": "vllm",
            "logprobs-mode": "raw_logprobs" if config.sampling.temperature == 1 else "processed_logprobs",
            "max-lora-rank": lora_rank and next((rank for rank in _RANKS if rank >= lora_rank), lora_rank),
            "gpu-memory-utilization": self.sleeps and 0.4,
        }
        switches = {
            "enable-lora": lora_rank,
            "enable-sleep-mode": self.sleeps,
            "trust-remote-code": config.trust_remote_code,
        }
        self._command = [program, *settings.command[1:], *(f"--{name}={x}" for name, x in flags.items() if x)]
        self._command += [*(f"--{name}" for name, on in switches.items() if on), *settings.args]
        self._needs_dev_routes = self.sleeps or not lora_rank
        self.key = f"sk-{secrets.token_hex(24)}"

    def start(self, number: int) -> tuple[Child, str]:
        """Return the process and its URL."""
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        width = self._config.sampler.tensor_parallel
        environment = {
            _COMMAND: json.dumps([*self._command, f"--port={port}"]),
            "VLLM_API_KEY": self.key,
            "VLLM_HOST_IP": LOOPBACK,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": str(int(self._needs_dev_routes)),
        } | (
            {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus[number * width : (number + 1) * width])} if self._gpus else {}
        )
        launch = Launch(
            role="sampler",
            module=__name__,
            patience=self._config.patience,
            folder=self._folder,
            environment=environment,
            label=f"replica {number}",
        )
        child = Child(launch)
        child.allow(math.inf)  # it is timed by the tokens that it produces
        return child, f"http://{LOOPBACK}:{port}"
