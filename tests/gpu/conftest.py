"""Every test here runs on `device`: a GPU, or the CPU where RAYMEGA_TEST_DEVICE=cpu asks for a rehearsal."""

import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def device():
    if os.environ.get("RAYMEGA_TEST_DEVICE") == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; `scripts/gpu-check --rehearse` runs it on the CPU")
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def cuda(device):
    """For a test that a CPU cannot rehearse."""
    if device.type != "cuda":
        pytest.skip("has no counterpart on a CPU")
    return device
