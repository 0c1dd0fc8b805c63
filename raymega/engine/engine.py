"""One rank's model and optimizer, and the arithmetic of a step."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raymega.data.batch import MicroBatch, Share
from raymega.engine.job import Job
from raymega.engine.kernels import choose_kernels, choose_micro_batch
from raymega.engine.stopwatch import Stopwatch
from raymega.errors import CheckpointError
from raymega.keys import derive
from raymega.model.flops import useful_flops
from raymega.model.init import initialise
from raymega.model.inputs import Kernels, to_inputs
from raymega.model.transformer import Scores, Transformer
from raymega.optim.layerwise import OPTIMIZERS
from raymega.optim.norms import squared_norms
from raymega.parallel.mesh import Mesh, to_device
from raymega.parallel.sharding import Sharded
from raymega.parallel.spec import Piece


@dataclass(frozen=True)
class Measured:
    """A step's totals over all ranks, the same on each."""

    losses: dict[str, float]  # the mean of each term
    grad_norm: float
    tokens: int
    flops: float
    shared: list[float]  # the sums of what the ranks passed in

    @property
    def loss(self) -> float:
        return total_loss(self.losses)


def total_loss(losses: dict[str, float]) -> float:
    return sum(loss for term, loss in losses.items() if "/" not in term)  # those are parts of other terms


def _means(terms: Sequence[str], sums: Sequence[float], counts: Sequence[float]) -> dict[str, float]:
    return {term: total / count for term, total, count in zip(terms, sums, counts, strict=False) if count}


class Engine:
    def __init__(self, job: Job, mesh: Mesh, kernels: Kernels | None = None) -> None:
        self.job, self.mesh, self.seed = job, mesh, job.config.train.seed
        self.kernels = kernels = kernels or choose_kernels(job, mesh.device)
        head = job.task.head(job.model, mesh.tensor, kernels)
        self.model = Transformer(job.model, head, mesh.tensor, kernels, job.config.layout.recompute)
        master = torch.promote_types(kernels.dtype, torch.float32)
        self.sharded = Sharded(self.model, self.model.all_blocks, mesh, master, kernels.dtype)
        self.shards = self.sharded.shards
        self.optimizer = OPTIMIZERS[job.config.optim.kind](self.shards, job.config.optim, mesh.world)
        micro_batch = choose_micro_batch(job, mesh.device, sum(shard.param.numel() for shard in self.shards))
        self.share = Share(mesh.data.rank, mesh.data.size, micro_batch)
        self.stopwatch = Stopwatch(mesh.device)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(shard.spec.shape) for shard in self.shards)

    def initialise(self, tick: Callable[[], None] = lambda: None) -> None:
        """Draw the first weights, and overwrite those that `model.init_from` has."""
        initialise(self.shards, self.seed)
        if self.job.first_weights is not None:
            self.job.first_weights.load(self.shards, tick)
        elif self.job.config.model.init_from is not None:
            raise CheckpointError(f"the checkpoints of {self.job.config.run.dir} have vanished; start the run again")

    def state(self) -> dict[str, Piece]:
        """Return live views of the weights and the optimizer's moments. Loading fills them in place."""
        state = {f"weights/{shard.name}": shard.piece(shard.weight) for shard in self.shards}
        for kind, moments in self.optimizer.moments.items():
            state |= {f"{kind}/{shard.name}": shard.piece(moments[shard.name]) for shard in self.shards}
        return state

    def backward(self, batches: Sequence[MicroBatch], scale: float = 1.0, shared: Sequence[float] = ()) -> Measured:
        """Leave `scale` times the gradient of the global batch's loss in the shards.

        Collective over the world. The totals are read in the step's only wait for the device, and `shared` lets the
        caller add up its own numbers in the same message.
        """
        self.sharded.drop_gradients()
        terms = list(batches[0].counts)
        counts = self.mesh.data.sum(self._vector([sum(batch.counts[term] for batch in batches) for term in terms]))
        weights = scale / counts.clamp(min=1)
        sums = torch.zeros_like(counts)
        for batch in batches:
            self.sharded.before_micro_batch(last=batch is batches[-1])
            with self.stopwatch("forward"):
                scores = self._forward(batch, weights * (not batch.filler), training=True)
            with self.stopwatch("backward"):
                scores.objective.backward()
            if not batch.filler:
                sums += torch.stack([scores.sums[term] for term in terms])
        work = [sum(b.num_tokens for b in batches), sum(useful_flops(self.job.model, b) for b in batches)]
        once = torch.cat([self._vector(work), sums, counts * (self.mesh.data.rank == 0)]) * (self.mesh.tensor.rank == 0)
        with self.stopwatch("totals"):
            totals = self.mesh.world.sum(torch.cat([self._squared_norm()[None], once, self._vector(shared)]))
            squared, tokens, flops, *rest = totals.tolist()
        losses = _means(terms, rest, rest[len(terms) :])
        return Measured(losses, math.sqrt(squared) / scale, round(tokens), flops, rest[2 * len(terms) :])

    def update(self, lr: float, number: int, grad_norm: float, scale: float = 1.0) -> None:
        """Unscale and clip the gradients, and apply update `number`."""
        limit = self.job.config.optim.clip_grad
        factor = min(1.0, limit / (grad_norm + 1e-6) if limit else 1.0) / scale
        with self.stopwatch("optimizer"):
            if factor != 1:
                torch._foreach_mul_([shard.grad for shard in self.shards], factor)
            self.optimizer.step(lr, number)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[MicroBatch]) -> tuple[dict[str, float], dict[int, Any]]:
        """Return the mean of each term that had targets, and this rank's predictions. Collective over the world."""
        self.sharded.drop_gradients()
        totals, terms, predictions = self._vector([0.0]), [], dict[int, Any]()
        for batch in batches:
            terms = list(batch.counts)
            scores = self._forward(batch, self._vector([1.0] * len(terms)), training=False)
            sums = torch.stack([scores.sums[term] for term in terms]).double() * (not batch.filler)
            totals = totals + torch.stack([sums, self._vector(list(batch.counts.values()))])
            if not batch.filler and self.mesh.tensor.rank == 0:
                predictions.update(zip(batch.indices, scores.predictions, strict=False))
        self.sharded.release()
        return _means(terms, *self.mesh.data.sum(totals).tolist()), predictions

    def _forward(self, batch: MicroBatch, weights: Tensor, training: bool) -> Scores:
        if training and self.kernels.fused_attention:
            # The fused kernel draws from torch's generator, so a replay on the same layout needs it reseeded.
            torch.manual_seed(derive(self.seed, "fused", batch.indices.start, self.mesh.tensor.rank))
        inputs = to_inputs(batch, self.kernels, derive(self.seed, "dropout") if training else None)
        return self.model(inputs, dict(zip(batch.counts, weights, strict=True)))

    def _squared_norm(self) -> Tensor:
        grads = [shard.grad for shard in self.shards if shard.owned and shard.weight.numel()]
        return squared_norms(grads).sum() if grads else self._vector([0.0])[0]

    def _vector(self, values: Sequence[float]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.float64), self.mesh.device)
