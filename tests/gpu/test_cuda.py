"""Properties of one step on a GPU that a whole run does not show."""

from dataclasses import replace

import pytest
import torch

from raymega.engine.engine import Engine
from raymega.engine.process import tune_process
from raymega.job.kernels import choose_kernels
from raymega.parallel.mesh import Mesh
from tests.gradients import assert_same_step, gradients, one_step
from tests.tiny import tiny_job


@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_keyed_dropout_is_the_same_on_both_devices(corpus, cuda, kind):
    job = tiny_job(corpus, kind)
    tune_process(job, cuda)
    hashed = replace(choose_kernels(job, torch.device("cpu")), hashed_dropout=True)
    measured, pieces = one_step(job, mesh=Mesh(cuda))
    on_gpu = (measured, {name: piece.data.cpu() for name, piece in pieces.items()})
    assert_same_step(gradients(job, kernels=hashed), on_gpu, 1e-9)


def test_a_step_waits_for_the_device_once(corpus, cuda):
    job = tiny_job(
        corpus, train__precision="bf16", model__hidden_size=256, layout__micro_batch=4, layout__compile=False
    )
    tune_process(job, cuda)
    engine = Engine(job, Mesh(cuda))
    engine.initialise()
    batches = engine.splitter.load(job.data.train, range(8))
    engine.forward_backward(batches)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            engine.update(1e-3, 1, engine.forward_backward(batches).grad_norm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(wait.message) for wait in waits) == 1
