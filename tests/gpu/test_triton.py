"""The Triton kernel. On the simulator it runs in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kit.paged import PagedCase

SHARED_MEMORY = 99 << 10  # for a block on sm_86 and sm_89. An A100 (sm_80) has 163 KB, and an H100 (sm_90) 227 KB


@pytest.fixture
def kernel(monkeypatch):
    from headway.models.kernels.cuda import paged_attention

    if interpreter := sys.modules.get("simcuda.triton_launch"):
        monkeypatch.setattr(interpreter, "interpret", True)
    return paged_attention


@pytest.mark.parametrize("case", PagedCase.ALL, ids=str)
def test_it_is_plain_attention(kernel, case):
    case.check(kernel.attend, "cuda", torch.float16)


@pytest.mark.parametrize(("dtype", "splits"), [(torch.float32, 1), (torch.bfloat16, 8)], ids=str)
def test_it_is_plain_attention_in_any_precision_and_number_of_splits(kernel, monkeypatch, dtype, splits):
    monkeypatch.setattr(kernel, "_PROGRAMS_PER_MULTIPROCESSOR", 999)
    monkeypatch.setattr(kernel, "MAX_SPLITS", splits)
    PagedCase(window=200, boost=12).check(kernel.attend, "cuda", dtype)


def test_it_compiles_for_ampere_and_hopper_within_their_shared_memory(record_property):
    environment = {name: value for name, value in os.environ.items() if name not in ("SIMCUDA", "TRITON_INTERPRET")}
    command = [sys.executable, Path(__file__).parents[1] / "kit" / "compile_triton.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    builds = json.loads(done.stdout)
    assert {build["target"] for build in builds} == {80, 90}
    assert all(build["tensor_cores"] == (build["dtype"] != "fp32") for build in builds)
    most = max(build["shared"] for build in builds)
    record_property("shared memory of the Triton kernel on sm_80 and sm_90, at most", f"{most >> 10} KB")
    assert 0 < most <= SHARED_MEMORY
