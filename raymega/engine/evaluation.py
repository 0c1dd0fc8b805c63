"""Scoring a held-out split."""

import math
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raymega.data.batch import MicroBatch
from raymega.data.held_out import EvaluationSet
from raymega.data.sample import Scorable
from raymega.engine.engine import Engine, total_loss
from raymega.engine.feed import prefetch
from raymega.errors import ConfigError
from raymega.job.messages import AMOUNTS, File, Heartbeat, Link, Metrics, finite, loss_name, metric_of
from raymega.model.head import Scores


@dataclass
class Totals:
    """Sums over some samples."""

    losses: dict[str, float] = field(default_factory=dict)  # by term
    targets: Counter[str] = field(default_factory=Counter)  # by term
    samples: int = 0
    tokens: int = 0
    bytes: int | None = 0  # of the text that was predicted; None where that is not defined

    def add(self, other: "Totals") -> None:
        for term, loss in other.losses.items():
            self.losses[term] = self.losses.get(term, 0.0) + loss
        self.targets.update(other.targets)
        self.samples += other.samples
        self.tokens += other.tokens
        self.bytes = None if self.bytes is None or other.bytes is None else self.bytes + other.bytes

    def means(self) -> dict[str, float]:
        """A term that had no targets is left out."""
        return {term: loss / self.targets[term] for term, loss in self.losses.items() if self.targets[term]}

    def metrics(self) -> dict[str, float | None]:
        means = self.means()
        metrics = {"valid_loss": finite(total_loss(means) if means else math.nan)}
        if self.bytes:
            metrics["valid_bits_per_byte"] = finite(self.losses["lm"] / math.log(2) / self.bytes)
        return metrics

    def amounts(self) -> dict[str, Any]:
        return {"samples": self.samples, "tokens": self.tokens, "targets": dict(self.targets), "bytes": self.bytes}


class Tally:
    """What one rank has scored of each corpus. The losses stay on the device until `totals` is called."""

    def __init__(self, scored: EvaluationSet) -> None:
        self.predictions: dict[int, Any] = {}
        self._token_bytes = scored.token_bytes
        self._corpora = list(scored.parts)
        self._ends = [positions.stop for positions in scored.parts.values()]
        self._totals: dict[str, Totals] = defaultdict(Totals)
        self._losses: dict[str, Tensor] = {}  # [terms]

    def add(self, batch: MicroBatch, scores: Scores) -> None:
        corpus = self._corpora[bisect_right(self._ends, batch.indices.start)]
        self._totals[corpus].add(
            Totals({}, Counter(batch.counts), len(batch.indices), batch.num_tokens, self._count_bytes(batch))
        )
        losses = torch.stack([scores.sums[term] for term in self._totals[corpus].targets]).double()
        self._losses[corpus] = losses + self._losses.get(corpus, 0)
        self.predictions.update(zip(batch.indices, scores.predictions, strict=False))

    def totals(self) -> dict[str, Totals]:
        for corpus, totals in self._totals.items():
            totals.losses = dict(zip(totals.targets, self._losses[corpus].tolist(), strict=True))
        return dict(self._totals)

    def _count_bytes(self, batch: MicroBatch) -> int | None:
        if self._token_bytes is None:
            return None
        inputs = batch.stream.ids if batch.wanted is None else batch.stream.ids[batch.wanted]
        return self._token_bytes.count(batch.fields["labels"].astype(int), inputs)


def evaluate(engine: Engine, load: Callable[[range], list[MicroBatch]], step: int, link: Link) -> None:
    """Send the evaluation's line, and any files. Collective over the world."""
    began = time.perf_counter()
    scored, world = engine.job.evaluation_set, engine.mesh.world
    batch_size = max(engine.job.config.train.global_batch, engine.splitter.num_replicas)

    def batches() -> Iterator[MicroBatch]:
        for positions in scored.parts.values():  # a head sums over its micro-batch, so none may mix corpora
            for first in range(0, len(positions), batch_size):
                yield from load(positions[first : first + batch_size])
                link.send(Heartbeat())

    tally = Tally(scored)
    engine.evaluate(prefetch(batches()), tally.add)
    own = (tally.totals(), tally.predictions if isinstance(scored.dataset, Scorable) else {})
    gathered: list[Any] = [own] * world.size
    if world.size > 1:
        dist.gather_object(own, gathered if world.rank == 0 else None)
    if world.rank != 0:
        return
    totals = _sum_over_ranks(scored, (rank_totals for rank_totals, _ in gathered))
    record = {"step": step, **_metrics(totals)}
    if isinstance(scored.dataset, Scorable):
        predictions = {index: each for _, rank_predictions in gathered for index, each in rank_predictions.items()}
        record |= _score_predictions(scored.dataset, [predictions[index] for index in range(scored.size)], link)
    if not engine.job.steps:
        record[AMOUNTS] = {corpus: each.amounts() for corpus, each in totals.items()}
    link.send(Metrics(record | {"eval_seconds": time.perf_counter() - began, "time": time.time()}))


def _sum_over_ranks(scored: EvaluationSet, gathered: Iterable[dict[str, Totals]]) -> dict[str, Totals]:
    """Return the totals of all the data, under an empty name, and then those of each corpus of a blend."""
    totals = {corpus: Totals() for corpus in ("", *scored.parts)}
    for rank_totals in gathered:
        for corpus, each in rank_totals.items():
            totals[""].add(each)
            if corpus:
                totals[corpus].add(each)
    return totals


def _metrics(totals: dict[str, Totals]) -> dict[str, Any]:
    metrics: dict[str, Any] = {"valid_loss": None}  # keeps its place, ahead of its terms
    metrics |= {f"valid_{loss_name(term)}": finite(loss) for term, loss in totals[""].means().items()}
    for corpus, each in totals.items():
        metrics |= {metric_of(metric, corpus): value for metric, value in each.metrics().items()}
    return metrics


def _score_predictions(dataset: Scorable, predictions: list[Any], link: Link) -> dict[str, float | None]:
    scored = dataset.score(predictions)
    if taken := scored.metrics.keys() & {"loss", "step", "time", "eval_seconds", AMOUNTS}:
        raise ConfigError(f"the task reports a metric named {min(taken)}, a name that the record uses; rename it")
    for name, data in scored.files.items():
        link.send(File(name, data))
    return {name: finite(value) for name, value in scored.metrics.items()}
