"""The hand-written kernels against torch's, and the GPU's kernels as far as a CPU can run them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raymega.engine.kernels import choose_kernels
from raymega.keys import Draws
from raymega.model import products
from raymega.model.dropout import HashNoise, StreamNoise, draw_keep, dropout, mix32
from raymega.model.keyed_attention import Pattern, keyed_attention
from tests.gradients import assert_same_step, gradients
from tests.tiny import tiny_job

CPU = torch.device("cpu")
NO_DROPOUT = {"model__dropout": 0, "model__attention_dropout": 0}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_keyed_attention_has_the_gradient_of_its_forward(causal, recompute):
    pattern = Pattern((0, 5, 7), (0, 5, 7), causal, None, (11, 12), 0.3, 1, recompute)
    inputs = torch.randn(3, 8, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    q, k, v = (tensor.clone().requires_grad_() for tensor in inputs)
    assert torch.autograd.gradcheck(lambda q, k, v: keyed_attention(q, k, v, 0.5, pattern), (q, k, v), fast_mode=True)


def test_attention_dropout_keeps_the_expected_output():
    q = torch.zeros(200, 50, 2)
    out = keyed_attention(q, q, q + 1, 1.0, Pattern((0, 200), (0, 200), False, None, (5,), 0.25, 0, False))
    assert out.mean().item() == pytest.approx(1, abs=0.003)
    assert out.std().item() == pytest.approx((0.25 / 0.75 / 200) ** 0.5, rel=0.05)  # that of independent draws


def test_a_rank_draws_its_own_heads_of_the_same_mask():
    whole = draw_keep(Draws(), 7, 0.5, (4, 3, 5))
    assert torch.equal(draw_keep(Draws(), 7, 0.5, (2, 3, 5), first=2), whole[2:])
    assert not torch.equal(whole[:2], whole[2:])


@pytest.mark.parametrize("noise", [StreamNoise((1, 2), (0, 500, 1000)), HashNoise(mix32(torch.arange(1000)))])
def test_dropout_masks_are_independent(noise):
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
        kernels = replace(choose_kernels(job, CPU), fused_attention=True, hashed_dropout=True, row_multiple=64)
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
