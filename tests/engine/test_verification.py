"""Choosing kernels, checking them at the start, and doing without one that fails."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import raymega
from raymega.engine import verification
from raymega.errors import ConfigError
from raymega.job.kernels import choose_kernels, without
from raymega.model.kernels import triton_attention
from raymega.parallel.mesh import Mesh
from tests.interpreter import interpreted
from tests.ranks import on_ranks, train_on_ranks
from tests.tiny import column, events, tiny_config, tiny_job

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
SMALL = {"model__num_layers": 1, "model__num_heads": 1, "train__steps": 2, "train__global_batch": 2}
SMALL |= {"run__eval_samples": 1}


@pytest.mark.parametrize(
    ("device", "settings", "attention", "flash"),
    [
        (CPU, {}, "blockwise", False),
        (CPU, {"layout__kernels": "triton"}, "triton", False),
        (CUDA, {}, "triton", True),
        (CUDA, {"train__precision": "fp32"}, "triton", False),
        (CUDA, {"train__precision": "fp64"}, "blockwise", False),
        (CUDA, {"layout__kernels": "triton"}, "triton", False),
        (CUDA, {"layout__kernels": "torch"}, "padded", True),
        (CUDA, {"layout__kernels": "torch", "model__attention_kernel": "keyed"}, "blockwise", False),
        (CUDA, {"model__attention_kernel": "keyed"}, "triton", True),
        (CUDA, {"model__attention_kernel": "fused"}, "padded", True),
    ],
)
def test_the_config_and_the_device_choose_the_attention(corpus, device, settings, attention, flash):
    kernels = choose_kernels(tiny_job(corpus, **{"train__precision": "bf16"} | settings), device)
    assert (kernels.attention, kernels.flash_attention) == (attention, flash)


def test_a_run_that_asks_for_keyed_dropout_keeps_it_without_triton(corpus):
    job = tiny_job(corpus, train__precision="bf16", model__attention_kernel="keyed")
    assert without("triton", choose_kernels(job, CUDA), job).attention == "blockwise"


def _does_not_build(*args, **kwargs):
    raise RuntimeError("ptxas failed")


def _with_other_masks(call, *args, launch=triton_attention._Call.launch):
    launch(call if call.row_keys is None else replace(call, row_keys=call.row_keys + 2), *args)


def _skips_the_keys(call, program, *outputs, launch=triton_attention._Call.launch):
    launch(call, program, *outputs)
    if program == "key_value_gradient":
        outputs[0][-1:].fill_(torch.nan)


def _train_with_a_fault_on_rank_one(config, launch):
    if os.environ["RANK"] == "1":
        triton_attention._Call.launch = launch
    return raymega.train(config)


@interpreted
@pytest.mark.parametrize(
    ("launch", "cause"),
    [(_does_not_build, "ptxas failed"), (_with_other_masks, "output is off"), (_skips_the_keys, "gradient of k")],
)
def test_a_kernel_that_fails_on_one_rank_is_dropped_by_all_with_one_warning(corpus, tmp_path, launch, cause):
    config = tiny_config(corpus, "gpt", tmp_path / "faulty", layout__kernels="triton", **SMALL)
    on_ranks(2, _train_with_a_fault_on_rank_one, config, launch)
    (warning,) = events(tmp_path / "faulty", "kernels")
    assert warning["level"] == "warning"
    assert all(words in warning["message"] for words in ("rank 1", cause, "All ranks use", "slower"))
    assert events(tmp_path / "faulty", "start")[0]["kernels"]["attention"] == "blockwise"
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path / "plain", **SMALL))
    assert column(tmp_path / "faulty") == pytest.approx(column(tmp_path / "plain"), abs=1e-9, rel=0)


@interpreted
def test_going_on_with_other_masks_is_said(corpus, tmp_path):
    settings = SMALL | {"train__steps": 3}
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path, run__stop_at_step=1, **settings))
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path, run__stop_at_step=2, layout__kernels="torch", **settings))
    assert not events(tmp_path, "kernels")
    train_on_ranks(1, tiny_config(corpus, "gpt", tmp_path, layout__kernels="triton", **settings))
    (warning,) = events(tmp_path, "kernels")
    assert "From step 3 dropout draws other masks" in warning["message"]


@pytest.mark.parametrize(("precision", "warned"), [("fp32", True), ("bf16", False)])
def test_plain_fp32_on_a_gpu_is_warned_of(corpus, precision, warned):
    with mock.patch.object(verification, "_first_problem", return_value=None):  # the checks need the device
        verified = verification.verify_kernels(tiny_job(corpus, train__precision=precision), Mesh(CUDA))
    assert ["Set it to bf16" in warning for warning in verified.warnings] == [True] * warned


def test_the_kernel_that_takes_over_is_checked_too(corpus):
    def check(job, kernels, part, case):
        if case is not None and part in ("flash", "triton"):
            raise RuntimeError("no compiler\nSet TORCHDYNAMO_VERBOSE=1")

    job = tiny_job(corpus, "gpt", train__precision="bf16", model__attention_dropout=0)
    with mock.patch.object(verification, "_check", check), mock.patch.object(verification, "_require_alive"):
        verified = verification.verify_kernels(job, Mesh(CUDA))
    assert (verified.kernels.attention, verified.kernels.flash_attention) == ("padded", False)
    (warning,) = verified.warnings
    assert warning.count("RuntimeError: no compiler") == 2


def test_a_sound_bias_passes_in_bf16(corpus):
    settings = {"model__num_heads": 1, "model__hidden_size": 8, "data__seq_len": 512, "task__num_sentinels": 100}
    job = tiny_job(corpus, "t5", train__precision="bf16", model__attention_kernel="fused", **settings)
    assert not verification.verify_kernels(job, Mesh()).warnings


def test_triton_on_a_cpu_is_refused_without_the_interpreter(corpus, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match="TRITON_INTERPRET=1"):
        raymega.train(tiny_config(corpus, "gpt", tmp_path / "run", layout__kernels="triton", cluster__device="cpu"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"model__attention_kernel": "fused"}, "set one of them to auto"), ({"model__head_size": 320}, "up to 256")],
)
def test_a_choice_that_no_device_could_follow_is_refused(corpus, settings, words):
    with pytest.raises(ConfigError, match=words):
        tiny_job(corpus, layout__kernels="triton", **settings)
