"""The attention kernels on the device, against float64. Each variant is compiled, so there are few."""

from dataclasses import replace

import pytest
import torch

from raymega.model.kernels.attend import attend
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.compare import AttentionCase, compare_attention
from tests.attention_cases import NAMED_CASES


@pytest.fixture
def kernels(cuda):
    return Kernels(cuda, torch.bfloat16, "triton", hashed_dropout=True, row_multiple=64)


@pytest.mark.parametrize("name", NAMED_CASES)
def test_triton_matches_float64(kernels, name):
    compare_attention(NAMED_CASES[name], kernels)


@pytest.mark.parametrize("name", ["bidirectional", "causal", "cross", "grouped queries", "causal window", "documents"])
def test_torchs_flash_attention_matches_float64(kernels, name):
    compare_attention(replace(NAMED_CASES[name], rate=0.0), replace(kernels, flash_attention=True))


def test_backward_gives_the_same_bits_every_time(kernels):
    pattern = AttentionCase((1000, 300, 748), 8, 2, 64, 0.125, causal=True, rate=0.1, bias=True).pattern(kernels)
    shapes = [(2048, 8, 64), (2048, 2, 64), (2048, 2, 64), (8, 1999)]
    leaves = [torch.randn(shape, device=kernels.device, dtype=kernels.dtype, requires_grad=True) for shape in shapes]
    first, *others = (torch.autograd.grad(attend(*leaves, pattern, kernels).square().sum(), leaves) for _ in range(5))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
