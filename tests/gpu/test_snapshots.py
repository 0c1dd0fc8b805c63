"""Snapshots of a device's state, which it copies while the next step runs."""

import pytest
import torch

from raymega.engine.engine import Engine
from raymega.job.progress import Progress
from raymega.parallel.mesh import Mesh
from tests.tiny import tiny_job


def test_a_snapshot_holds_its_own_step_although_the_next_follows_at_once(device, corpus):
    pytest.importorskip("zlib_ng", reason="a worker needs it, and comes only with Ray")
    from tests.snapshots.holding import OneRank, holders, restore

    job = tiny_job(corpus, "gpt", train__precision="fp32", layout__compile=False)
    engine = Engine(job, Mesh(device))
    engine.initialise()
    batches = engine.splitter.load(job.data.train, range(8))
    engine.update(1e-3, 1, engine.forward_backward(batches).grad_norm)
    expected = {name: each.data.clone() for name, each in engine.state().items()}
    with holders(2) as pair:
        rank = OneRank(engine.state(), engine.mesh, pair)
        assert rank.snapshots.take(Progress(1), saving=False)
        grad_norm = engine.forward_backward(batches).grad_norm
        rank.snapshots.before_update()
        engine.update(1e-3, 2, grad_norm)
        rank.snapshots._collect(block=True)
        restore(rank.newest([1]), engine.state())
    torch.testing.assert_close({name: each.data for name, each in engine.state().items()}, expected, rtol=0, atol=0)
