"""Seconds from killing one of two nodes to the next training step: raymega beside stock elastic Ray Train.

python benchmarks/recovery.py

Both get a fresh cluster with Ray's default node health checks, and both checkpoint as they go. The stock trainer's
model is a single linear layer, which favours it.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from raymega.launch.ray.local_cluster import local_cluster
from raymega.verify.fault_injector import FaultInjector
from raymega.verify.miniature import shrink
from tests.processes import wait_until
from tests.tiny import tiny_config, write_corpus


def raymega_seconds(scratch):
    elastic = {"cluster.workers": [1, 2], "run.checkpoint_every": 5}
    job = shrink(tiny_config(write_corpus(scratch / "corpus")), str(scratch / "run"), 10**6, elastic)
    with local_cluster() as cluster:
        nodes = [cluster.add_node(1) for _ in range(2)]
        with FaultInjector(job, step_seconds=0.1) as run:
            run.wait_until(lambda: run.seen("checkpoint") and run.steps[-1]["workers"] == 2)
            return run.through(partial(cluster.kill_node, nodes[1]), 1)


def stock_loop(config):
    import ray.train.torch
    import torch

    context, scratch = ray.train.get_context(), Path(config["scratch"])
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 8))
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            getattr(model, "module", model).load_state_dict(torch.load(f"{folder}/weights.pt"))
    for step in range(10**6):
        model(torch.ones(8)).sum().backward()
        time.sleep(0.1)
        if context.get_world_size() == 1 and (scratch / "killed").exists():
            return time.time()
        if step % 20 == 0:
            with tempfile.TemporaryDirectory() as folder:
                torch.save(getattr(model, "module", model).state_dict(), f"{folder}/weights.pt")
                ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(folder))
        if step == 21 and context.get_world_size() == 2:
            (scratch / "training").touch()


def stock_seconds(scratch):
    with local_cluster() as cluster:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        nodes = [cluster.add_node(1) for _ in range(2)]
        trainer = TorchTrainer(
            stock_loop,
            train_loop_config={"scratch": str(scratch)},
            scaling_config=ScalingConfig(num_workers=(1, 2)),
            run_config=RunConfig(storage_path=str(scratch / "stock"), failure_config=FailureConfig(max_failures=5)),
        )
        result = ThreadPoolExecutor(1).submit(trainer.fit)
        wait_until((scratch / "training").exists, 300)
        (scratch / "killed").touch()
        began = time.time()
        cluster.kill_node(nodes[1])
        return result.result(600).return_value - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ours, stock = raymega_seconds(Path(folder)), stock_seconds(Path(folder))
    print(f"raymega {ours:.1f} s, stock Ray Train {stock:.1f} s: {stock / ours:.1f} times as long")
