"""The CUDA path against the CPU's. These need no Ray."""

from dataclasses import replace

import pytest
import torch

from raymega.engine.engine import Engine
from raymega.engine.kernels import choose_kernels
from raymega.parallel.mesh import Mesh
from tests.gradients import assert_same_step, gradients, one_step
from tests.tiny import tiny_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda", 0)


def on_gpu(job, kernels=None):
    measured, pieces = one_step(job, kernels, Mesh(CUDA))
    return measured, {name: piece.data.cpu() for name, piece in pieces.items()}


@pytest.mark.parametrize("kind", ["bert", "gpt"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2), ("fp16", 4e-3)])
def test_the_fused_compiled_step_matches_the_cpu(corpus, kind, precision, tolerance):
    settings = {"model__dropout": 0, "model__attention_dropout": 0}
    exact = gradients(tiny_job(corpus, kind, **settings))
    assert_same_step(exact, on_gpu(tiny_job(corpus, kind, train__precision=precision, **settings)), tolerance)


@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_keyed_dropout_is_the_same_on_both_devices(corpus, kind):
    job = tiny_job(corpus, kind)
    hashed = replace(choose_kernels(job, torch.device("cpu")), hashed_dropout=True)
    assert_same_step(gradients(job, kernels=hashed), on_gpu(job), 1e-9)


def test_a_step_waits_for_the_device_once(corpus):
    job = tiny_job(corpus, train__precision="bf16", layout__micro_batch=4)
    engine = Engine(job, Mesh(CUDA))
    engine.initialise()
    batches = engine.share.load(job.data.train, range(8))
    engine.backward(batches)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            engine.update(1e-3, 1, engine.backward(batches).grad_norm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(wait.message) for wait in waits) == 1
