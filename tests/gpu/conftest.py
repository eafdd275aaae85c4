"""Tests of what only CUDA runs. Those that count or inject faults ask for `sim`, and skip on a real GPU."""

import gc
import os

import pytest

SIMULATED = os.environ.get("SIMCUDA") == "1"


@pytest.fixture(autouse=True)
def cuda():
    import torch

    if not torch.cuda.is_available():
        pytest.fail("There is no GPU. `make test-sim` runs these tests on a simulated one.")
    gc.collect()  # earlier tests' models
    yield
    torch.cuda.set_device(0)


@pytest.fixture
def sim():
    if not SIMULATED:
        pytest.skip("needs the simulator")
    from simcuda import device

    capacity = device.capacity.value
    yield device
    vars(device.state).update(vars(device.State()))
    device.capacity.value = capacity


@pytest.fixture
def two_gpus(monkeypatch):
    import torch

    if SIMULATED:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def project(project):
    project.settings |= {"device": "auto", "dtype": "auto", "steps": 3}
    return project
