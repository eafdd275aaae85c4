"""Which GPU each learner and each vLLM server gets, and what vLLM is known not to do."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import headway
from headway import protocol
from headway.config import settings
from headway.inference.vllm import support
from headway.learner import tensors
from headway.learner.client import placing
from headway.model_ref import locate
from headway.models import devices
from headway.utils import machine
from kit import models
from kit.local import Local


def config_of(**given):
    return settings.load(None, {"model": "a/b", "data": ["x"], "rewards": ["length"]} | given)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [*"4567"])


@pytest.mark.parametrize(
    ("given", "learners", "servers"),
    [
        ({"sampler": "vllm"}, [0, 1, 2, 3], ["4", "5", "6", "7"]),
        ({"sampler": {"name": "vllm", "tensor_parallel": 2}}, [0, 1, 2, 3], ["45", "67"]),
        ({"sampler": {"name": "vllm", "replicas": 1}}, [0, 1, 2, 3], ["4"]),
        ({"sampler": {"name": "vllm", "gpus": [0]}, "cluster": {"learners": 1}}, [1], ["4"]),
        ({"sampler": {"name": "vllm", "gpus": [3, 0]}}, [1, 2], ["7", "4"]),
        ({"sampler": "vllm", "device": "cuda:2"}, [2], ["6"]),
        ({"sampler": "vllm", "rewards": [{"use": "length", "device": "cuda"}]}, [1, 2, 3], ["5", "6", "7"]),
    ],
    ids=str,
)
def test_each_gets_its_own_gpus(four_gpus, given, learners, servers):
    config = config_of(**given)
    assert placing.local_devices(config) == [f"cuda:{number}" for number in learners]
    assert placing.vllm_gpus(config) == [list(names) for names in servers]


def test_more_gpus_than_there_are_is_bad_input(four_gpus):
    with pytest.raises(headway.InputError, match="need GPU 5, and there are 4"):
        placing.vllm_gpus(config_of(sampler={"name": "vllm", "replicas": 3, "tensor_parallel": 2}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU here")
@pytest.mark.parametrize(("cuda", "cause"), [("13.0", "the driver is too old"), (None, "has no CUDA")])
def test_a_gpu_that_torch_cannot_use_is_named(tiny, monkeypatch, cuda, cause):
    monkeypatch.setattr(machine, "installed_gpus", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    (notice,) = Local(tiny(), device="auto").loaded.notices
    assert notice.startswith("Running on the CPU.") and cause in notice
    assert Local(tiny(), device="cpu").loaded.notices == []
    with pytest.raises(headway.InputError, match=cause):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("NCCL error: unhandled cuda error. Last error: Failed to CUDA calloc async 608 bytes", True),
        ("ncclUnhandledCudaError: Failed to CUDA host alloc 2147483648 bytes", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("out of resource: shared memory, Required: 131072", False),
    ],
)
def test_libraries_allocation_errors_are_seen_as_out_of_memory(message, expected):
    assert devices.is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize(
    ("kind", "adapter", "given", "message"),
    [
        ("llama", {"use_dora": True}, {}, "which has use_dora"),
        ("llama", {"modules_to_save": ["lm_head"]}, {}, "which has modules_to_save"),
        ("llama", None, {"dtype": "float32"}, "no LoRA in float32"),
        ("gpt2", None, {}, "no LoRA for GPT-2"),
    ],
)
def test_what_vllm_cannot_load_is_refused(tiny, tmp_path, kind, adapter, given, message):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": tiny(kind)} | (adapter or {})))
    policy = locate(str(tmp_path) if adapter else tiny(kind), "model")
    with pytest.raises(headway.InputError, match=message):
        support.refuse_unsupported(config_of(sampler="vllm", **given), policy, on_gpus=True)
    whole = config_of(sampler="vllm", lora={"rank": 0}, **given)
    support.refuse_unsupported(whole, locate(tiny(kind), "model"), on_gpus=True)


def test_lag_is_refused_where_vllms_logprobs_cannot_correct_for_it(tiny):
    """The settings themselves stay valid, so that a run which has them can still be exported and evaluated."""
    config = config_of(sampler="vllm", max_lag=1, sampling={"temperature": 0.7, "top_p": 0.9})
    with pytest.raises(headway.InputError, match="over the whole vocabulary"):
        support.refuse_unsupported(config, locate(tiny(), "model"), on_gpus=False)


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(path).items()}


def test_full_weights_are_published_under_the_checkpoints_own_names(tmp_path, monkeypatch):
    """transformers fuses Mixtral's experts as it loads them, and vLLM knows only the stored names."""
    model = models.write(tmp_path / "model", "mixtral")
    local, stored = Local(model, lora={"rank": 0}), tensors_in(tmp_path / "model")
    assert stored.keys() != local.learner.policy.model.state_dict().keys()
    monkeypatch.setattr(tensors, "_FILE_BYTES", 1000)
    local.answer(protocol.PublishWeights(tmp_path / "published"))
    torch.testing.assert_close(tensors_in(tmp_path / "published"), stored, rtol=0, atol=0)
    index = json.loads((tmp_path / "published" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == stored.keys() and len(set(index["weight_map"].values())) > 2
    assert transformers.AutoConfig.from_pretrained(tmp_path / "published").architectures == ["MixtralForCausalLM"]
