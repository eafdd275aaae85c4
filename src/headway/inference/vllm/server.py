"""Start a vLLM server as a supervised process."""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from headway.config.config import Config
from headway.errors import InputError
from headway.events import ProgressReport
from headway.model_ref import ModelRefs, no_hub_kernels
from headway.runtime.launch.launcher import LOOPBACK
from headway.runtime.process.channel import Channel
from headway.runtime.process.child import Child
from headway.runtime.process.supervised import Launch
from headway.utils.progress import Pace

_COMMAND = "HEADWAY_COMMAND"
_SHORTEST_CONTEXT = 64  # the probe of the weights must fit
_SPARE_STOP_STRINGS = 64  # for an agent's own
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that vLLM takes


def main(connection: socket.socket) -> None:
    """Replace this process with the server, which keeps the channel open, unread, for as long as it lives."""
    Channel(connection).send(ProgressReport("serving", Pace.PATIENT))
    connection.set_inheritable(True)
    command = json.loads(os.environ.pop(_COMMAND))
    os.execv(command[0], command)


class Starter:
    """Builds vLLM's command line from the run's settings, and starts a server with it for each replica."""

    def __init__(
        self,
        config: Config,
        sources: ModelRefs,
        lora_rank: int,
        gpus: list[list[str]],
        *,
        memory_share: float | None,
        context: int,
        pictures: bool = False,
    ) -> None:
        """Raise InputError if vLLM is not installed, or cannot share the learners' GPUs.

        gpus: those of each server. memory_share: the share of each GPU's memory that vLLM may use, if a learner is on
        that GPU too. context: the most tokens that the model takes. pictures: whether requests may have any.
        """
        settings = config.sampler
        self._config = config
        self.gpus = gpus
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        program = shutil.which(settings.command[0], path=path)
        if program is None:
            raise InputError(
                f'The sampler "vllm" needs {settings.command[0]}. Install headway with its `vllm` extra, or '
                "`pip install vllm`."
            )
        self.sleeps = memory_share is not None
        if self.sleeps and config.max_lag:
            raise InputError("With max_lag, sampling and learning overlap. Give vLLM its own GPUs in sampler.gpus.")
        model = sources.policy.root
        tokenizer = sources.tokenizer
        self.model_refs = model, tokenizer
        flags = {
            "model": model.name,
            "revision": model.revision,
            "tokenizer": tokenizer.name,
            "tokenizer-revision": tokenizer.revision,
            "dtype": config.dtype,
            "tensor-parallel-size": settings.tensor_parallel,
            "generation-config": "vllm",
            "logprobs-mode": "raw_logprobs" if config.sampling.temperature == 1 else "processed_logprobs",
            "max-lora-rank": _max_lora_rank(lora_rank) if lora_rank else None,
            "max-model-len": _max_model_len(config, context),
            "gpu-memory-utilization": round(memory_share, 2) if memory_share else None,
        }
        if pictures:
            flags["mm-processor-kwargs"] = json.dumps(config.images.processor) if config.images.processor else None
            flags["limit-mm-per-prompt"] = json.dumps({"video": 0, "audio": 0})  # it would set memory aside for them
        switches = {
            "enable-scale-out": pictures,  # the only route that takes token ids with pictures
            "enable-lora": lora_rank,
            "enable-sleep-mode": self.sleeps,
            "trust-remote-code": config.trust_remote_code,
        }
        self._command = [program, *settings.command[1:]]
        self._command += [f"--{name}={value}" for name, value in flags.items() if value]
        self._command += [f"--{name}" for name, on in switches.items() if on]
        self._command += settings.args
        # No key guards the routes for sleeping and for full weights, and one of them runs any method of the engine.
        self._needs_dev_routes = self.sleeps or not lora_rank
        self._sockets: Path | None = None
        self.key = f"sk-{secrets.token_hex(24)}"

    def start(self, number: int) -> tuple[Child, str]:
        """Start this replica's server. Return the process, and its URL or the path of its socket."""
        if self._needs_dev_routes:
            if self._sockets is None:
                self._sockets = Path(tempfile.mkdtemp(prefix="headway-"))  # only this user may enter it
            address = str(self._sockets / f"{number}-{secrets.token_hex(2)}")
            listen = [f"--uds={address}"]
        else:
            with socket.create_server((LOOPBACK, 0)) as free:
                port = free.getsockname()[1]
            address = f"http://{LOOPBACK}:{port}"
            listen = [f"--host={LOOPBACK}", f"--port={port}"]
        environment = no_hub_kernels() | {
            _COMMAND: json.dumps([*self._command, *listen]),
            "VLLM_API_KEY": self.key,
            "VLLM_HOST_IP": LOOPBACK,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": str(int(self._needs_dev_routes)),
            "VLLM_MAX_STOP_STRINGS": str(len(self._config.sampling.stop) + _SPARE_STOP_STRINGS),
        }
        if self.gpus[number]:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[number])
        launch = Launch(
            role="sampler",
            module=__name__,
            patience=self._config.patience,
            folder=self._config.out,
            environment=environment,
            label=f"replica {number}",
        )
        child = Child(launch)
        child.allow(math.inf)  # it is timed by the tokens that it produces
        return child, address

    def close(self) -> None:
        if self._sockets:
            shutil.rmtree(self._sockets, ignore_errors=True)


def _max_lora_rank(lora_rank: int) -> int:
    """Round up to a rank that vLLM takes. One that is above them all is passed on as it is."""
    return next((rank for rank in _RANKS if rank >= lora_rank), lora_rank)


def _max_model_len(config: Config, context: int) -> int | str:
    """Return the longest sequence that the run can have, or "auto" (as much as fits) if nothing bounds it."""
    if not config.max_prompt_tokens or config.multi_turn:
        return "auto"
    longest = config.max_prompt_tokens + config.sampling.max_new_tokens
    return min(context, max(longest, _SHORTEST_CONTEXT))
