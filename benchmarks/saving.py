"""How long a save holds training up: in the background, blocking, and a bare copy of the state for scale.

python benchmarks/saving.py
"""

import statistics
import tempfile
import time

import torch
from workloads import workload

from raymega.checkpoint.store import Store
from raymega.engine.engine import Engine
from raymega.engine.saver import Saver
from raymega.job.job import plan_job
from raymega.job.progress import Progress
from raymega.parallel.mesh import Mesh
from raymega.storage.paths import storage_path


class Silent:
    def send(self, message):
        assert getattr(message, "error", None) is None


def median_seconds(action, between=lambda: None):
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
        between()
    return f"{statistics.median(seconds[1:]):.3f} s (the first time {seconds[0]:.3f} s)"


if __name__ == "__main__":
    torch.set_num_threads(1)
    engine = Engine(plan_job(*workload("gpt", {})), Mesh())
    engine.initialise()
    state = engine.state()
    copies = {name: torch.empty_like(piece.data) for name, piece in state.items()}
    print(f"State: {sum(piece.data.nbytes for piece in state.values()) >> 20} MiB")
    print("Copy in memory:", median_seconds(lambda: [copies[name].copy_(piece.data) for name, piece in state.items()]))
    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(Store(storage_path(folder)), "0" * 8, Mesh().world, Silent())
        print("Background save:", median_seconds(lambda: saver.save(state, Progress(), True), saver.wait))
        print("Blocking save:", median_seconds(lambda: saver.save(state, Progress(), False)))
