"""The benchmark's peer does the work that raymega does, and tuning it changes no result."""

import importlib

import pytest
import torch

from raymega.data.batch import collate
from raymega.engine.engine import Engine
from raymega.job.job import plan_job
from raymega.parallel.mesh import Mesh
from tests.processes import REPOSITORY

WORKLOADS = ["bert", "t5", "gpt", "ul2-base"]


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    return importlib.import_module("transformers_peer")


@pytest.fixture(params=WORKLOADS)
def job(request, peer):
    workloads = importlib.import_module("workloads")
    return plan_job(*workloads.workload(request.param, workloads.TINY))


def test_the_peer_has_as_many_parameters_and_tokens(peer, job):
    kind, samples = job.config.task.kind, job.data.train.samples(range(4))
    model, batch = peer.build_model(kind, job.arch), peer.tuned_batch(kind, samples)
    assert model.num_parameters() == Engine(job, Mesh()).num_parameters
    tokens = int((batch["input_ids"] != 0).sum())
    if kind == "ul2":
        tokens += int((batch["labels"] != peer.IGNORE).sum())
    assert tokens == collate(samples, range(4)).num_tokens


def test_the_tuned_peer_has_the_stock_loss_and_gradients(peer, job):
    kind, samples = job.config.task.kind, job.data.train.samples(range(4))
    model = peer.build_model(kind, job.arch).eval()
    stock = peer.StockLoss(model)(peer.stock_batch(kind, samples, job.config.data.seq_len))
    tuned = peer.TunedLoss(kind, model)(peer.tuned_batch(kind, samples))
    torch.testing.assert_close(tuned, stock)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(tuned, parameters), torch.autograd.grad(stock, parameters))
