"""The learner's process: it carries out or refuses each request of `headway.protocol`."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import socket
import traceback
from pathlib import Path
from typing import Any

import torch
from torch.distributed import DistError

from headway import protocol
from headway.distributed.process_group import ProcessGroup
from headway.errors import InputError
from headway.inference.builtin import session
from headway.inference.builtin.token_sampler import NotFiniteError
from headway.learner import assembly, export, model_files, tensors
from headway.learner.learner import Learner, frozen_logprobs
from headway.learner.load_check.check import UnsoundError
from headway.learner.startup import Startup
from headway.models import devices, loading
from headway.models.kernels.cuda.progress import DeviceProgress
from headway.models.policy import PolicyModel
from headway.protocol import Refusal
from headway.runtime.process import worker
from headway.runtime.waiting import OverdueError, block
from headway.store import files
from headway.utils import machine, progress
from headway.utils.progress import Pace, phase
from headway.utils.text import summarize

# Errors that are only a consequence of another rank's failure.
_PEER_FAILURE = re.compile("by peer|[Cc]onnection (reset|closed)|Broken pipe|remote process exited")
_PEER_FAILURE_DELAY_SECONDS = 3.0
# Errors of a GPU or of the network, which a restart may cure. An assert in a kernel is the model's own fault.
_MACHINE_FAILURE = re.compile("CUDA (driver )?error(?!: (device-side assert|no kernel image))|NCCL|[Gg]loo")


def main(connection: socket.socket) -> None:
    _keep_freed_memory()
    loading.stay_quiet()
    torch.set_num_threads(min(torch.get_num_threads(), machine.cores()))  # torch does not know of a CPU quota
    watched = "HEADWAY_RANK" in os.environ or torch.cuda.is_available()
    host = LearnerWorker(watched=watched)
    worker.serve(connection, host.answer, host.heartbeat if watched else None)


class LearnerWorker:
    """Answers the controller's requests, and holds the models and any sampling session between them."""

    _policy: PolicyModel
    _tokenizer: Any
    _startup: Startup
    _learner: Learner | None = None
    _gpu_progress: DeviceProgress | None = None
    _session: session.Session | None = None

    def __init__(self, *, watched: bool = False) -> None:
        """watched: whether a side thread calls `heartbeat`."""
        self.ranks = ProcessGroup()
        self._watched = watched

    def heartbeat(self) -> int:
        """Report any work that the GPU has finished, and return the collectives entered. A side thread calls this."""
        if self._gpu_progress is None:
            return self.ranks.collectives()
        if self._gpu_progress.advanced():
            progress.finished()
        return self._gpu_progress.collectives

    def answer(self, request: protocol.Request[Any]) -> object:
        """Return the request's reply, or a Refusal if the controller can act on the error. Raise any other error."""
        try:
            return self._carry_out(request)
        except Exception as error:
            refusal = _refusal(error) or _unfit_model(error, request)
            if refusal is None:
                if self.ranks.size > 1 and _PEER_FAILURE.search(str(error)):
                    _let_the_other_rank_report_first()
                raise
        self._end_session()
        self._forget_prompts()
        gc.collect()  # the traceback held the activations
        with contextlib.suppress(RuntimeError):  # the device may no longer be usable
            devices.release_memory()
        return refusal

    def _carry_out(self, request: protocol.Request[Any]) -> object:
        if isinstance(request, protocol.SuspendSampling):
            unfinished = self._session.unfinished() if self._session else {}
            self._end_session()
            return unfinished
        if not isinstance(request, protocol.SampleTurns) or request.anew:
            self._end_session()
        if not (self._session or isinstance(request, protocol.ComputeLogprobs | protocol.Update)):
            self._forget_prompts()
        if self._learner and not isinstance(request, protocol.Sample | protocol.SampleTurns):
            self._learner.release()
        match request:
            case protocol.Listen():
                return self.ranks.listen(request.host)
            case protocol.Join():
                self._join(request)
            case protocol.GatherWeights() if self._policy.shards:
                with phase("gathering the weights"):
                    self._policy.shards.gather()
            case protocol.PublishWeights():
                with phase("writing the weights for the sampler"):
                    export.write_weights(self._policy, request.folder, self.ranks, self._policy.dtype)
                devices.release_memory()  # vLLM may share this GPU
            case protocol.SampleTurns():
                with phase("sampling"):
                    if not self._session:
                        if self._learner and request.batch_size:
                            self._learner.prefill(request, request.turns.values())
                        self._session = session.Session(self._policy, request, self._decode)
                    return self._session.advance(request)
            case protocol.Load():
                return self._load(request)
            case protocol.TryFeature():
                with phase(f"trying {request.feature}", Pace.OPAQUE):
                    return self._startup.check.attempt(request.feature)
            case protocol.DropFeature():
                self._startup.check.drop(request.feature)
            case protocol.Prepare():
                loaded, self._learner = self._startup.finish()
                return loaded
            case protocol.PlanMemory():
                with phase("planning memory", Pace.OPAQUE):
                    return assembly.plan_from_shapes(request, self.ranks)
            case protocol.Sample():
                with phase("sampling"):
                    if self._learner:
                        self._learner.prefill(request, request.generations)
                    return session.sample(self._policy, request, self._decode)
            case protocol.ComputeLogprobs() if self._learner:
                with phase("computing log-probs and values"):
                    return self._learner.compute_logprobs(request)
            case protocol.ComputeLogprobs():
                with phase("computing log-probs"):
                    return frozen_logprobs(self._policy, request)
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
        device = devices.choose_device(request.device)
        self.ranks.neighbours = request.neighbours
        devices.use(device)
        own_cores = machine.cores() // request.neighbours
        torch.set_num_threads(max(1, min(torch.get_num_threads(), own_cores)))
        # NCCL can take a minute to find its routes, and shows no progress meanwhile.
        with phase("trying a first collective", Pace.PATIENT if device.type == "cuda" else Pace.STEADY):
            self.ranks.join(request.rank, request.size, (request.host, request.port), device)

    def _load(self, request: protocol.Load) -> protocol.PendingFeatures:
        startup = Startup(request, self.ranks)
        self._startup = startup
        self._policy = startup.policy
        self._tokenizer = startup.tokenizer
        gpus = [device for device in set(startup.homes.values()) if device.type == "cuda"]
        if gpus and self._watched:
            self._gpu_progress = DeviceProgress(gpus, self.ranks.collectives)
            progress.defer_ticks(self._gpu_progress.mark)
        return startup.begin_check()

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
        _require_a_place_for_all(request.folder, self._policy)
        if self._learner:
            self._learner.restore(request.folder)
        else:
            weights = {f"policy.{name}": tensors.LocalTensor(p) for name, p in self._policy.trained.items()}
            tensors.load_into(weights, request.folder, "weights", self.ranks)

    def _export(self, request: protocol.Export) -> None:
        with phase("writing the model", Pace.OPAQUE):
            export.write_result(self._policy, request, self.ranks)
            if self.ranks.rank == 0:
                model_files.write(self._startup.model_files, self._tokenizer, request.folder)
        with phase("flushing the model to disk", Pace.PATIENT):
            if self.ranks.rank == 0:
                for path in request.folder.iterdir():
                    files.sync(path)


def _require_a_place_for_all(checkpoint: Path, policy: PolicyModel) -> None:
    """Raise InputError if the checkpoint has weights that the policy lacks. It may have some that are now frozen."""
    names = [f"policy.{name}" for name, _ in policy.model.named_parameters()]
    known = {*names, *map(tensors.text_only_name, names)}
    extra = [name for name in tensors.stored_names(checkpoint, "weights") - known if name.startswith("policy.")]
    if extra:
        raise InputError(f"{checkpoint} does not fit this model, which has no place for its {min(extra)}.")


def _let_the_other_rank_report_first() -> None:
    """Pause before failing, so that the controller hears of the original cause before this consequence of it."""
    with contextlib.suppress(OverdueError):
        block(lambda: False, what="news of another rank", whom="the controller", seconds=_PEER_FAILURE_DELAY_SECONDS)


def _refusal(error: Exception) -> Refusal | None:
    """Return the reply for a failure that the controller can act on. The weights are as they were."""
    stack = "".join(traceback.format_exception(error))
    if isinstance(error, UnsoundError):
        return Refusal(cause="feature", message=str(error), stack=stack)
    if devices.is_out_of_memory(error):
        return Refusal(cause="memory", message=summarize(error), stack=stack)
    if isinstance(error, InputError):
        return Refusal(cause="input", message=str(error), stack=stack)
    if isinstance(error, NotFiniteError):
        return Refusal(cause="numbers", message=str(error), stack=stack)
    if isinstance(error, OSError) or "(os error" in str(error):  # safetensors wraps the system's errors
        return Refusal(cause="disk", message=summarize(error), stack=stack)
    return None


def _unfit_model(error: Exception, request: protocol.Request[Any]) -> Refusal | None:
    """Return the reply for an error in starting up that a restart would only meet again. No data is involved yet."""
    if isinstance(request, protocol.Load):
        doing = f"loading {request.sources.policy.name} and running it for the first time"
    elif isinstance(request, protocol.PlanMemory):
        doing = f"planning memory for {request.load.sources.policy.name}"
    elif isinstance(request, protocol.Prepare):
        doing = "planning memory and setting up the optimizer"
    else:
        return None
    if isinstance(error, DistError) or _PEER_FAILURE.search(str(error)) or _MACHINE_FAILURE.search(str(error)):
        return None
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = (
        f"This model cannot be used with these settings. While {doing}, line {frame.lineno} of {frame.filename} raised "
        f"{summarize(error).rstrip('.')}. Check that transformers itself can run the model in this dtype and on this "
        "device. --verbose shows the whole stack."
    )
    return Refusal(cause="input", message=message, stack="".join(traceback.format_exception(error)))


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel after every pass, only to fault them in again."""
    trim_threshold = -1  # M_TRIM_THRESHOLD in malloc.h
    mmap_threshold = -3  # M_MMAP_THRESHOLD
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 2**31 - 1)
