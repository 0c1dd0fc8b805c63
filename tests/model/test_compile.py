"""Compiled blocks, as far as a CPU can check them: the graphs are captured, but no code is generated."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from raymega.engine.engine import Engine
from raymega.engine.kernels import choose_kernels
from raymega.parallel.mesh import Mesh
from tests.gradients import assert_same_step, gradients
from tests.tiny import tiny_job


@pytest.fixture
def graphs(monkeypatch):
    captured, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs):
        captured.append(graph)
        return graph

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda module, **options: compile_module(module, backend=backend, **options)
    )
    torch.compiler.reset()
    counters.clear()
    return captured


def test_the_gpu_kernels_compile_whole_and_not_again_for_each_layer_or_length(corpus, graphs):
    job = tiny_job(corpus, "gpt", model__num_layers=5, data__seq_len=16, layout__compile=True, train__precision="fp32")
    kernels = replace(choose_kernels(job, torch.device("cpu")), attention="padded", hashed_dropout=True)
    engine, lengths = Engine(job, Mesh(), kernels), set()
    engine.initialise()
    for step in range(12):
        (batch,) = engine.share.load(job.data.train, range(8 * step, 8 * step + 3 + step % 6))
        engine.backward([batch])
        lengths.add(batch.num_tokens)
    assert len(lengths) == 6
    assert not counters["graph_break"]
    assert 1 <= len(graphs) <= 3


def test_compiling_on_a_cpu_keeps_the_keyed_masks(corpus, graphs):
    compiled = gradients(tiny_job(corpus, "gpt", layout__compile=True))
    assert graphs
    assert_same_step(gradients(tiny_job(corpus, "gpt")), compiled, 1e-12)
