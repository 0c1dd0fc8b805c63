"""Scoring a held-out split."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from raymega.data.batch import MicroBatch
from raymega.data.sample import Dataset, Scorable
from raymega.engine.engine import Engine, total_loss
from raymega.engine.feed import Load, prefetch
from raymega.errors import ConfigError
from raymega.job.messages import File, Heartbeat, Link, Metrics, finite, loss_name


def evaluate(engine: Engine, dataset: Dataset, load: Load, step: int, link: Link) -> None:
    """Send the evaluation's line, and any files. Collective over the world."""
    began = time.perf_counter()
    config, world = engine.job.config, engine.mesh.world
    samples = range(dataset.size if isinstance(dataset, Scorable) else min(dataset.size, config.run.eval_samples))
    batch_size = max(config.train.global_batch, engine.splitter.num_replicas)

    def batches() -> Iterator[MicroBatch]:
        for first in samples[::batch_size]:
            yield from load(samples[first : first + batch_size])
            link.send(Heartbeat())

    losses, predictions = engine.evaluate(prefetch(batches()))
    gathered: list[Any] = [predictions] * world.size
    if isinstance(dataset, Scorable) and world.size > 1:
        dist.gather_object(predictions, gathered if world.rank == 0 else None)
    if world.rank != 0:
        return
    record: dict[str, Any] = {"step": step, "valid_loss": finite(total_loss(losses) if losses else math.nan)}
    record |= {f"valid_{loss_name(term)}": finite(loss) for term, loss in losses.items()}
    if isinstance(dataset, Scorable):
        merged = {}
        for rank_predictions in gathered:
            merged.update(rank_predictions)
        scored = dataset.score([merged[index] for index in samples])
        if taken := scored.metrics.keys() & {"loss", "step", "time", "eval_seconds"}:
            raise ConfigError(f"the task reports a metric named {min(taken)}, a name that the record uses; rename it")
        record |= {name: finite(value) for name, value in scored.metrics.items()}
        for name, data in scored.files.items():
            link.send(File(name, data))
    link.send(Metrics(record | {"eval_seconds": time.perf_counter() - began, "time": time.time()}))
