"""The hand-written kernels against torch's, and the GPU's kernels as far as a CPU can run them."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raymega.job.kernels import choose_kernels
from raymega.keys import Draws
from raymega.model.dropout import draw_keep, dropout
from raymega.model.inputs import DropoutPlan, to_rows
from raymega.model.kernels import products
from raymega.model.kernels.blockwise import blockwise_attention
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.compare import AttentionCase
from raymega.model.kernels.exponentials import exponentiate, exponentiate_in_place
from raymega.model.kernels.scatter import add_rows_in_runs
from tests.gradients import assert_same_step, gradients
from tests.tiny import tiny_job

CPU = torch.device("cpu")
NO_DROPOUT = {"model__dropout": 0, "model__attention_dropout": 0}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_blockwise_attention_has_the_gradient_of_its_forward(causal, recompute):
    pattern = AttentionCase((5, 2), 2, 2, 4, 0.5, causal=causal, rate=0.3, first_head=1).pattern(Kernels(CPU))
    pattern = replace(pattern, recompute=recompute)
    inputs = torch.randn(3, 8, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    q, k, v = (tensor.clone().requires_grad_() for tensor in inputs)
    assert torch.autograd.gradcheck(lambda *qkv: blockwise_attention(*qkv, None, pattern), (q, k, v), fast_mode=True)


def test_attention_dropout_keeps_the_expected_output():
    q = torch.zeros(200, 50, 2)
    out = blockwise_attention(q, q, q + 1, None, AttentionCase((200,), 50, 50, 2, 1, rate=0.25).pattern(Kernels(CPU)))
    assert out.mean().item() == pytest.approx(1, abs=0.003)
    assert out.std().item() == pytest.approx((0.25 / 0.75 / 200) ** 0.5, rel=0.05)  # that of independent draws


def test_a_rank_draws_its_own_heads_of_the_same_mask():
    whole = draw_keep(Draws(), 7, 0.5, (4, 3, 5))
    assert torch.equal(draw_keep(Draws(), 7, 0.5, (2, 3, 5), first=2), whole[2:])
    assert not torch.equal(whole[:2], whole[2:])


def noise_of(hashed):
    return to_rows(
        np.array([500, 500]), Kernels(CPU, hashed_dropout=hashed, row_multiple=1), DropoutPlan(0, 500, 1), (1, 2)
    ).noise


@pytest.mark.parametrize("hashed", [False, True])
def test_no_two_sites_of_a_model_share_a_mask(hashed):
    noise, ones = noise_of(hashed), torch.ones(1000, 16)
    masks = [dropout(ones, 0.5, noise.at_layer(layer), site) for layer in range(4) for site in range(3)]
    for first, second in combinations(masks, 2):
        assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("hashed", [False, True])
def test_dropout_masks_are_independent(hashed):
    noise = noise_of(hashed)
    first, second = (dropout(torch.ones(1000, 500), 0.1, noise, site) for site in (0, 1))
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first[:500], first[500:])]:
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.008


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_products_without_the_hardware_round_as_the_hardware_does(dtype, monkeypatch):
    monkeypatch.setattr(products, "has_half_hardware", lambda dtype: False)
    x, w = torch.randn(2, 40, 64, generator=torch.Generator().manual_seed(0))
    ours = products.linear(x.to(dtype), w, None)
    exact = F.linear(x.to(dtype).double(), w.to(dtype).double()).to(dtype)
    assert ours.dtype == dtype
    assert (ours == exact).float().mean() > 0.99
    assert not torch.equal(ours, F.linear(x, w).to(dtype))


@pytest.mark.parametrize("kind", ["bert", "gpt"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 1e-5), ("bf16", 3e-2), ("fp16", 4e-3)])
def test_each_precision_is_near_float64(corpus, kind, precision, tolerance):
    exact, rounded = gradients(tiny_job(corpus, kind)), gradients(tiny_job(corpus, kind, train__precision=precision))
    assert_same_step(exact, rounded, tolerance)
    assert abs(exact[0].grad_norm - rounded[0].grad_norm) > tolerance * 1e-5


@pytest.mark.parametrize("option", ["reset_attention", "reset_positions", "eod_mask_loss"])
def test_end_of_document_options_change_the_step_alike_in_both_kernels(corpus, option):
    def step(kernel, on):
        settings = {f"task__{option}": on, "model__attention_kernel": kernel, "data__seq_len": 140}
        return gradients(tiny_job(corpus, "gpt", **settings, **NO_DROPOUT))

    assert_same_step(step("keyed", True), step("fused", True), 1e-12)
    assert abs(step("keyed", True)[0].loss - step("keyed", False)[0].loss) > 1e-7


@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_the_gpu_kernels_do_not_depend_on_the_micro_batch(corpus, kind):
    def step(**settings):
        job = tiny_job(corpus, kind, model__attention_dropout=0, **settings)
        kernels = replace(choose_kernels(job, CPU), attention="padded", hashed_dropout=True, row_multiple=64)
        return gradients(job, kernels=kernels)

    assert_same_step(step(), step(layout__micro_batch=3, layout__recompute="full"), 1e-12)


def test_fused_attention_dropout_is_applied_and_replays(corpus):
    def step(**settings):
        return gradients(tiny_job(corpus, "gpt", model__attention_kernel="fused", model__dropout=0, **settings))

    assert_same_step(step(), step(layout__recompute="full"), 0)
    assert step()[0].loss != step(model__attention_dropout=0)[0].loss


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gives_the_step_of_the_default_kernel(corpus, monkeypatch):
    job = tiny_job(corpus, train__precision="fp32")
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    default = gradients(job)
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_SMALL_PRODUCT", 0)
    assert_same_step(default, gradients(job), 1e-5)


@pytest.mark.parametrize(("size", "count"), [(2, 1000), (300, 64), (300, 1000), (5000, 700), (3, 1), (3, 0)])
def test_the_segmented_sum_is_index_add(size, count):
    generator = torch.Generator().manual_seed(size + count)
    rows = (torch.rand(count, generator=generator) ** 6 * size).long()  # a few rows are most of them
    for shape in ((), (5,)):
        values = torch.randint(100, (count, *shape), generator=generator).double()
        target = torch.ones(size, *shape, dtype=torch.float64)
        expected = target.index_add(0, rows, values)
        add_rows_in_runs(target, rows, values)
        assert torch.equal(target, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("num_real", [0, 50, 70])
def test_both_forms_of_the_exponentials_agree(dtype, num_real):
    generator = torch.Generator().manual_seed(0)
    logits, labels = (
        torch.randn(600, 64, generator=generator).to(dtype),
        torch.randint(-9, 80, (600,), generator=generator),
    )
    torch.testing.assert_close(
        exponentiate(logits, labels, num_real), exponentiate_in_place(logits.clone(), labels, num_real)
    )
