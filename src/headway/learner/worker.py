"""The learner's process: each request of core.protocol, carried out or refused."""

from __future__ import annotations

import ctypes
import gc
import socket
import sys
import traceback
from typing import Any

import torch
from transformers import AutoTokenizer

from headway.core import protocol
from headway.core.config import Config
from headway.core.errors import InputError, summarize
from headway.core.progress import Pace, phase
from headway.core.protocol import Refusal
from headway.core.sources import Sources
from headway.learner import fastpath, tensors
from headway.learner.learner import Learner
from headway.learner.memory import Planner, Shape
from headway.model import devices, loading
from headway.model.network import Network
from headway.runtime import worker
from headway.sampler import builtin
from headway.sampler.drawing import NotFiniteError
from headway.store import files


def main(connection: socket.socket) -> None:
    _keep_freed_memory()
    loading.stay_quiet()
    worker.serve(connection, Host().answer)


class Host:
    _policy: Network
    _tokenizer: Any
    _learner: Learner | None = None
    _session: builtin.Session | None = None

    def answer(self, request: protocol.Request[Any]) -> object:
        try:
            return self._carry_out(request)
        except Exception as error:
            if (refusal := _refusal(error)) is None:
                raise
        self._end_session()
        gc.collect()  # the traceback held the activations
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return refusal

    def _carry_out(self, request: protocol.Request[Any]) -> object:
        if not isinstance(request, protocol.Advance) or request.anew:
            self._end_session()
        match request:
            case protocol.Advance():
                with phase("sampling"):
                    slots = request.limits.sampling_rows
                    self._session = self._session or builtin.Session(self._policy, request, self._decode, slots)
                    return self._session.advance(request)
            case protocol.Load():
                return self._load(request)
            case protocol.PlanMemory():
                with phase("planning memory", Pace.OPAQUE):
                    return _plan_from_shapes(request)
            case protocol.Sample():
                with phase("sampling"):
                    return builtin.sample(self._policy, request, self._decode)
            case protocol.Estimate() if self._learner:
                with phase("computing log-probs and values"):
                    return self._learner.estimate(request)
            case protocol.Update() if self._learner:
                with phase("learning"):
                    return self._learner.update(request)
            case protocol.Save() if self._learner:
                with phase("saving a checkpoint"):
                    return self._learner.save(request.folder)
            case protocol.Restore():
                with phase("reading a checkpoint"):
                    self._restore(request)
            case protocol.Export():
                self._export(request)
            case _:
                raise TypeError(f"A learner in this state cannot {type(request).__name__}.")
        return None

    def _load(self, request: protocol.Load) -> protocol.Loaded:
        config, sources = request.config, request.sources
        sys.path[:0] = request.search_path
        homes = (
            _homes(config, sources) if request.purpose == "train" else {"policy": devices.choose_device(config.device)}
        )
        if homes["policy"].type == "cuda":
            torch.cuda.set_device(homes["policy"])
        dtype = devices.choose_dtype(config.dtype, homes["policy"])
        notices = [notice for device in set(homes.values()) if (notice := devices.other_holders(device))]
        with phase("downloading and loading the model", Pace.PATIENT):
            self._tokenizer = sources.tokenizer.load(AutoTokenizer, trust_remote_code=config.trust_remote_code)
            if request.purpose == "eval-model":
                networks = {"policy": loading.load_frozen(sources.policy, config, homes["policy"], dtype)}
            else:
                networks = _networks(config, sources, homes, dtype)
        policy = self._policy = networks["policy"]
        planner = _planner(config, networks, homes, None)
        limits = planner.plan(request.prompt_tokens).limits
        if request.purpose != "export":
            with phase("checking the fast path", Pace.OPAQUE):
                for name, network in networks.items():
                    found = fastpath.enable(network, wanted=config.fast_path, merge=limits.merge and name == "policy")
                    notices += [notice if name == "policy" else f"The critic: {notice}" for notice in found]
        if request.purpose == "train":
            with phase("setting up the optimizer", Pace.PATIENT):
                if config.kl.coef and (sources.policy.base or not policy.adapter):
                    policy.keep_reference()
                self._learner = Learner(config, policy, networks.get("critic"))
        trained = sum(parameter.numel() for parameter in policy.trained.values())
        description = (
            f"{sources.policy.name} on {policy.device} in {str(dtype).removeprefix('torch.')}, "
            f"{'fast' if policy.shared else 'plain'} path"
            + (f", {trained:,} trained parameters{' (LoRA)' * bool(policy.adapter)}" if self._learner else "")
        )
        return protocol.Loaded(
            description=description,
            notices=notices,
            shared=all(network.shared for network in networks.values()),
            limits=limits,
            longest_sequence=planner.tokens_that_fit(checkpointing=True),
        )

    def _end_session(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _restore(self, request: protocol.Restore) -> None:
        if self._learner:
            self._learner.restore(request.folder)
        else:
            tensors.load_into({f"policy.{n}": p for n, p in self._policy.trained.items()}, request.folder, "weights")

    def _export(self, request: protocol.Export) -> None:
        with phase("writing the model", Pace.OPAQUE):
            self._write_model(request)
        with phase("flushing the model to disk", Pace.PATIENT):
            for path in request.folder.iterdir():
                files.sync(path)

    def _write_model(self, request: protocol.Export) -> None:
        model, adapter = self._policy.model, self._policy.adapter
        if adapter and not request.merge:
            adapter.save_pretrained(request.folder, save_embedding_layers=False)
            (request.folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
        else:
            model = (adapter.merge_and_unload() if adapter else model).to("cpu", getattr(torch, request.dtype))
            if not model.generation_config.do_sample:  # transformers loads this mix but refuses to save it
                model.generation_config.update(temperature=None, top_p=None, top_k=None)
            model.save_pretrained(request.folder, max_shard_size="5GB")
        self._tokenizer.save_pretrained(request.folder)


def _homes(config: Config, sources: Sources) -> dict[str, torch.device]:
    homes = {"policy": devices.choose_device(config.device)}
    if sources.critic and config.critic:
        homes["critic"] = devices.choose_device(config.critic.device or config.device, "critic.device")
    return homes


def _networks(
    config: Config, sources: Sources, homes: dict[str, torch.device], dtype: torch.dtype
) -> dict[str, Network]:
    torch.manual_seed(config.seed)
    networks = {"policy": loading.load(sources.policy, config, homes["policy"], dtype)}
    if sources.critic and "critic" in homes:
        networks["critic"] = loading.load(sources.critic, config, homes["critic"], dtype, trunk=True)
    return networks


def _planner(config: Config, networks: dict[str, Network], homes: dict[str, torch.device], card: int | None) -> Planner:
    models = {name: (Shape.of(network, config), str(homes[name])) for name, network in networks.items()}
    capacity = {str(device): card or devices.capacity(device) for device in homes.values()}
    return Planner(config, models, capacity, networks["policy"].dtype.itemsize)


def _plan_from_shapes(request: protocol.PlanMemory) -> protocol.MemoryPlan:
    config, sources = request.config, request.sources
    if request.card_bytes:
        named = {"policy": config.device} | (
            {"critic": config.critic.device or config.device} if config.critic and sources.critic else {}
        )
        homes = {name: torch.device(device if ":" in device else "cuda:0") for name, device in named.items()}
        dtype = torch.bfloat16 if config.dtype == "auto" else devices.choose_dtype(config.dtype, homes["policy"])
    else:
        homes = _homes(config, sources)
        dtype = devices.choose_dtype(config.dtype, homes["policy"])
    networks = _networks(config, sources, dict.fromkeys(homes, torch.device("meta")), dtype)
    return _planner(config, networks, homes, request.card_bytes).plan(request.prompt_tokens)


def _refusal(error: Exception) -> Refusal | None:
    """Return the reply for a failure that leaves this process sound and its weights as they were."""
    stack = "".join(traceback.format_exception(error))
    if devices.is_out_of_memory(error):
        return Refusal(cause="memory", message=summarize(error), stack=stack)
    if isinstance(error, InputError | NotFiniteError):
        return Refusal(cause="input" if isinstance(error, InputError) else "numbers", message=str(error), stack=stack)
    if isinstance(error, OSError) or "(os error" in str(error):  # safetensors wraps the system's errors
        return Refusal(cause="disk", message=summarize(error), stack=stack)
    return None


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel after every pass, only to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 2**31 - 1)
