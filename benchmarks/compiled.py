"""The GPU's kernels compiled by Inductor for this CPU, against the same kernels run eagerly. Needs a C++ compiler.

python benchmarks/compiled.py [bert gpt ul2]
"""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported

import torch
from torch._dynamo.utils import counters

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from raymega.engine.engine import Engine
from raymega.job.kernels import choose_kernels
from raymega.parallel.mesh import Mesh
from tests.tiny import tiny_job, write_corpus

STEPS = 20
SETTINGS = {"train__precision": "fp32", "train__global_batch": 16, "model__num_heads": 1}  # the interpreter is slow


def losses(job, compiled):
    """Return each step's loss, and the last step that compiled anything."""
    kernels = choose_kernels(job, torch.device("cuda"))
    engine = Engine(job, Mesh(), replace(kernels, device=torch.device("cpu"), compiled=compiled, gpu_chunks=True))
    engine.initialise()
    curve, last = [], 0
    for step in range(1, STEPS + 1):
        graphs = counters["stats"]["unique_graphs"]
        measured = engine.forward_backward(
            engine.splitter.load(job.data.train, range(16 * step, 16 * step + 3 + step % 13))
        )
        engine.update(1e-3, step, measured.grad_norm)
        curve.append(measured.loss)
        last = step if counters["stats"]["unique_graphs"] > graphs else last
    return torch.tensor(curve, dtype=torch.float64), last


with tempfile.TemporaryDirectory() as scratch:
    corpus = write_corpus(Path(scratch))
    for kind in sys.argv[1:] or ("bert", "gpt", "ul2"):
        torch.compiler.reset()
        counters.clear()
        job = tiny_job(corpus, kind, model__dropout=0.1, model__attention_dropout=0.1, **SETTINGS)
        began, (eager, _), (compiled, last) = time.monotonic(), losses(job, False), losses(job, True)
        print(
            f"{kind}: {counters['stats']['unique_graphs']} graphs, the last at step {last} of {STEPS}; "
            f"{len(counters['graph_break'])} breaks; losses within {(eager - compiled).abs().max():.0e}; "
            f"{time.monotonic() - began:.0f} s",
            flush=True,
        )
