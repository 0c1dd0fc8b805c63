"""Every attention kernel against float64. Triton's runs in its interpreter."""

import random
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raymega.model.dropout import gain_of, hashed_keep
from raymega.model.inputs import DropoutPlan, to_rows
from raymega.model.kernels.attend import attend
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.compare import AttentionCase, compare_attention
from raymega.model.kernels.pattern import Pattern
from raymega.model.kernels.reference import reference_attention
from tests.attention_cases import NAMED_CASES, random_case
from tests.interpreter import interpreted

CPU = torch.device("cpu")
TRITON = Kernels(CPU, torch.float64, "triton", hashed_dropout=True)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_torchs_attention(causal):
    documents, length = [0] * 5 + [1] * 7 + [0] * 4, 16
    case = AttentionCase((length,), 4, 2, 8, 0.3, documents=documents, causal=causal, window=6)
    q, k, v, bias = normal(length, 4, 8), normal(length, 2, 8, seed=1), normal(length, 2, 8, seed=2), normal(4, 31)
    mask = torch.full((4, length, length), -torch.inf, dtype=torch.float64)
    for m, n in np.ndindex(length, length):
        if documents[m] == documents[n] and abs(m - n) < 6 and (n <= m or not causal):
            mask[:, m, n] = bias[:, n - m + 15]
    batched = [part.transpose(0, 1)[None] for part in (q, k, v)]
    expected = F.scaled_dot_product_attention(*batched, mask, scale=0.3, enable_gqa=True)[0].transpose(0, 1)
    torch.testing.assert_close(reference_attention(q, k, v, bias, case.pattern(TRITON)), expected, rtol=0, atol=1e-12)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("name", NAMED_CASES)
def test_triton_matches_float64_in_half_precision(name):
    compare_attention(NAMED_CASES[name], replace(TRITON, dtype=torch.float16))


@interpreted
@pytest.mark.parametrize("seed", range(16))
def test_triton_matches_float64_on_random_cases(seed):
    dtype = (torch.float64, torch.float32, torch.float64, torch.bfloat16)[seed % 4]
    compare_attention(random_case(random.Random(seed), longest=90), replace(TRITON, dtype=dtype))


@pytest.mark.parametrize("attention", ["blockwise", "padded"])
def test_torchs_kernels_match_float64_on_random_cases(attention):
    for seed in range(40):
        case = replace(random_case(random.Random(seed), longest=200), rate=0.0)
        compare_attention(case, Kernels(CPU, torch.float64, attention))


def test_rows_that_already_form_a_batch_go_to_torch_unpadded():
    kernels = replace(TRITON, flash_attention=True)
    for case in (AttentionCase((16, 16), 4, 2, 8, 0.4, causal=True), AttentionCase((8, 8), 2, 2, 8, 1, (24, 24))):
        assert case.pattern(kernels).segments[0].uniform
        compare_attention(case, kernels)


@interpreted
def test_a_sample_and_a_head_alone_give_the_same_bits_as_in_a_batch():
    kernels, plan = replace(TRITON, dtype=torch.float16), DropoutPlan(0, 8, 2)

    def results(lengths, keys, rows, heads):
        layout = to_rows(np.array(lengths), kernels, plan, keys)
        parts = normal(4, 96, 2, 16).half()[:, rows, heads]
        q, k, v, upstream = F.pad(parts, (0, 0, 0, 0, 0, len(layout.positions) - sum(lengths)))
        leaves = [part.clone().requires_grad_() for part in (q, k, v)]
        out = attend(*leaves, None, Pattern(layout, layout, 0.25, rate=0.2, first_head=heads.start), kernels)
        return torch.stack([out, *torch.autograd.grad(out, leaves, upstream)])

    together = results((19, 70, 7), (5, 6, 7), slice(96), slice(0, 2))
    assert torch.equal(results((70,), (6,), slice(19, 89), slice(1, 2))[:, :70], together[:, 19:89, 1:])


def attention_mask(rate, length, num_heads, key=7, layer=0, cross=False):
    """Return [heads, queries, keys] for one sample."""
    rows = to_rows(np.array([length]), TRITON, DropoutPlan(0, 8, num_heads), (key,))
    rows = replace(rows, noise=rows.noise.at_layer(layer))
    row_keys, column_keys = Pattern(rows, rows, 1.0, cross=cross).dropout_keys(num_heads)
    return hashed_keep(row_keys, column_keys[:length], rate)


@interpreted
def test_the_kernel_drops_what_the_mask_says():
    rows = to_rows(np.array([80]), TRITON, DropoutPlan(0, 8, 2), (7,))
    rows = replace(rows, noise=rows.noise.at_layer(0))
    v = torch.eye(80, dtype=torch.float64)[:, None].repeat(1, 2, 1)  # so that the output is the weights
    weights = attend(0 * v, v, v, None, Pattern(rows, rows, 1.0, rate=0.3), TRITON).transpose(0, 1)
    torch.testing.assert_close(weights, attention_mask(0.3, 80, 2).double() * gain_of(0.3) / 80)


def standardised(mask, rate):
    return (mask.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_mask_has_its_rate_in_every_head_row_and_column(rate):
    z = standardised(attention_mask(rate, 256, 64), rate)
    assert abs(z.mean()) * z.numel() ** 0.5 < 4
    for dim in range(3):
        sums = z.sum(dim) / z.shape[dim] ** 0.5
        assert sums.std().item() == pytest.approx(1, abs=0.025)  # as for independent draws


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("dim", [0, 1, 2], ids=["heads", "queries", "keys"])
def test_every_pair_of_heads_queries_or_keys_is_independent(rate, dim):
    z = standardised(attention_mask(rate, 256, 64), rate).movedim(dim, 0).flatten(1)
    scores = (z @ z.T / z.shape[1] ** 0.5)[tuple(torch.triu_indices(len(z), len(z), 1))]
    assert scores.std().item() == pytest.approx(1, abs=0.06)
    assert scores.abs().max() < 5.2


def test_the_corners_of_a_box_are_independent():
    """A mask built from a key for each row and each column could tie four elements together, but no two."""
    z = standardised(attention_mask(0.5, 256, 16), 0.5)
    for first, second in combinations(range(3), 2):
        pairs = z * z.roll(1, first)
        assert abs((pairs * pairs.roll(1, second)).mean()) * z.numel() ** 0.5 < 4


def test_masks_differ_by_sample_layer_site_and_direction():
    masks = [attention_mask(0.5, 128, 8, **other) for other in ({}, {"key": 8}, {"layer": 1}, {"cross": True})]
    masks.append(masks[0].transpose(1, 2))
    for first, second in combinations(masks, 2):
        assert (first == second).double().mean().item() == pytest.approx(0.5, abs=0.01)
