"""The learner's process: each request of core.protocol, carried out or refused."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import socket
import sys
import traceback
from typing import Any

import torch
from transformers import AutoTokenizer

from headway.core import machine, protocol
from headway.core.errors import InputError, summarize
from headway.core.progress import Pace, phase
from headway.core.protocol import Refusal
from headway.distributed.process_group import ProcessGroup
from headway.inference.builtin import session
from headway.inference.builtin.drawing import NotFiniteError
from headway.learner import assembly, publishing, tensors
from headway.learner.learner import Learner
from headway.models import devices, loading
from headway.models.policy import PolicyModel
from headway.runtime import worker
from headway.runtime.waiting import OverdueError, block
from headway.store import files

_ECHO = re.compile("by peer|[Cc]onnection (reset|closed)|Broken pipe|remote process exited")
_ECHO_SECONDS = 3.0


def main(connection: socket.socket) -> None:
    _keep_freed_memory()
    loading.stay_quiet()
    host = Host()
    worker.serve(connection, host.answer, host.ranks.collectives if "HEADWAY_RANK" in os.environ else None)


class Host:
    _policy: PolicyModel
    _tokenizer: Any
    _learner: Learner | None = None
    _session: session.Session | None = None

    def __init__(self) -> None:
        self.ranks = ProcessGroup()

    def answer(self, request: protocol.Request[Any]) -> object:
        try:
            return self._carry_out(request)
        except Exception as error:
            if (refusal := _refusal(error)) is None:
                if self.ranks.size > 1 and _ECHO.search(str(error)):
                    with contextlib.suppress(OverdueError):  # so that the first cause is heard of first
                        block(lambda: False, what="news of another rank", whom="the controller", seconds=_ECHO_SECONDS)
                raise
        self._end_session()
        self._forget_prompts()
        gc.collect()  # the traceback held the activations
        _give_back_memory()
        return refusal

    def _carry_out(self, request: protocol.Request[Any]) -> object:
        if not isinstance(request, protocol.Advance) or request.anew:
            self._end_session()
        if not isinstance(request, protocol.Estimate | protocol.Update):
            self._forget_prompts()
        if self._learner and not isinstance(request, protocol.Sample | protocol.Advance):
            self._learner.release()
        match request:
            case protocol.Listen():
                return self.ranks.listen(request.host)
            case protocol.Join():
                with phase("trying a first collective"):
                    self._join(request)
            case protocol.Gather() if self._policy.shards:
                with phase("gathering the weights"):
                    self._policy.shards.gather()
            case protocol.Publish():
                with phase("writing the weights for the sampler"):
                    publishing.write(self._policy, request.folder, self.ranks, self._policy.dtype)
                _give_back_memory()  # vLLM may share this GPU
            case protocol.Advance():
                with phase("sampling"):
                    slots = request.limits.sampling_rows
                    self._session = self._session or session.Session(self._policy, request, self._decode, slots)
                    return self._session.advance(request)
            case protocol.Load():
                return self._load(request)
            case protocol.PlanMemory():
                with phase("planning memory", Pace.OPAQUE):
                    return assembly.plan_from_shapes(request, self.ranks)
            case protocol.Sample():
                with phase("sampling"):
                    if self._learner:
                        self._learner.prefill(request)
                    return session.sample(self._policy, request, self._decode)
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

    def _join(self, request: protocol.Join) -> None:
        device, self.ranks.neighbours = devices.choose_device(request.device), request.neighbours
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.set_num_threads(max(1, min(torch.get_num_threads(), machine.cores() // request.neighbours)))
        self.ranks.join(request.rank, request.size, (request.host, request.port), device)

    def _load(self, request: protocol.Load) -> protocol.Loaded:
        config, sources = request.config, request.sources
        sys.path[:0] = request.search_path
        homes = (
            assembly.homes_of(config, sources, self.ranks)
            if request.purpose == "train"
            else {"policy": devices.choose_device(config.device)}
        )
        if homes["policy"].type == "cuda":
            torch.cuda.set_device(homes["policy"])
        dtype = devices.choose_dtype(config.dtype, homes["policy"])
        notices = [notice for device in set(homes.values()) if (notice := devices.other_holders(device))]
        with phase("downloading and loading the model", Pace.PATIENT):
            self._tokenizer = sources.tokenizer.load(AutoTokenizer, trust_remote_code=config.trust_remote_code)
            if request.purpose == "eval-model":
                networks = {"policy": loading.load_frozen(sources.policy, config, homes["policy"], dtype)}
            elif request.shard:
                networks = assembly.load_networks(config, sources, dict.fromkeys(homes, torch.device("cpu")), None)
            else:
                networks = assembly.load_networks(config, sources, homes, dtype)
        policy = self._policy = networks["policy"]
        if request.shard:  # checked first, since a check that fails half-way would leave the ranks out of step
            notices += assembly.check_fast_path(networks, config, merge=False, to_shard=True)
            with phase("sharding the model", Pace.OPAQUE):
                for network in networks.values():
                    network.shard(self.ranks, dtype, offload=config.cluster.offload)
        planner = assembly.planner_for(
            config, networks, homes, None, self.ranks, self.ranks.size if request.shard else 1
        )
        limits = planner.plan(request.prompt_tokens).limits
        if request.purpose != "export" and not request.shard:
            notices += assembly.check_fast_path(networks, config, merge=limits.merge, to_shard=False)
        if request.purpose == "train":
            with phase("setting up the optimizer", Pace.PATIENT):
                if config.kl.coef and (sources.policy.base or not policy.adapter):
                    policy.keep_reference()
                self._learner = Learner(config, self.ranks, policy, networks.get("critic"))
        trained = sum(parameter.numel() for parameter in policy.trained.values())
        description = (
            f"{sources.policy.name} on {policy.device} in {str(dtype).removeprefix('torch.')}, "
            f"{'fast' if policy.shared else 'plain'} path"
            + f", {self.ranks.size} learners ({'sharded' if request.shard else 'replicated'})" * (self.ranks.size > 1)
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

    def _forget_prompts(self) -> None:
        if self._learner:
            self._learner.policy.prefilled.clear()

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _restore(self, request: protocol.Restore) -> None:
        if self._learner:
            self._learner.restore(request.folder)
        else:
            weights = {f"policy.{name}": tensors.Held(p) for name, p in self._policy.trained.items()}
            tensors.load_into(weights, request.folder, "weights", self.ranks)

    def _export(self, request: protocol.Export) -> None:
        with phase("writing the model", Pace.OPAQUE):
            self._write_model(request)
        with phase("flushing the model to disk", Pace.PATIENT):
            for path in request.folder.iterdir() if not self.ranks.rank else ():
                files.sync(path)

    def _write_model(self, request: protocol.Export) -> None:
        model, adapter = self._policy.model, self._policy.adapter
        if self.ranks.size > 1:
            publishing.write(self._policy, request.folder, self.ranks, getattr(torch, request.dtype))
        elif adapter and not request.merge:
            adapter.save_pretrained(request.folder, save_embedding_layers=False)
            (request.folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
        else:
            model = (adapter.merge_and_unload() if adapter else model).to("cpu", getattr(torch, request.dtype))
            if not model.generation_config.do_sample:  # transformers loads this mix but refuses to save it
                model.generation_config.update(temperature=None, top_p=None, top_k=None)
            model.save_pretrained(request.folder, max_shard_size="5GB")
        if not self.ranks.rank:
            self._tokenizer.save_pretrained(request.folder)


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


def _give_back_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel after every pass, only to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 2**31 - 1)
