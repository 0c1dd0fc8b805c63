"""One rank's model and optimizer, and the arithmetic of a step."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from raymega.data.batch import BatchSplitter, MicroBatch
from raymega.engine.process import choose_micro_batch
from raymega.engine.stages import build_stages, count_parameters
from raymega.engine.stopwatch import Stopwatch
from raymega.errors import CheckpointError, UserError
from raymega.job.job import Job
from raymega.job.kernels import choose_kernels
from raymega.keys import derive
from raymega.model.flops import useful_flops
from raymega.model.init import initialise
from raymega.model.inputs import DropoutPlan, to_inputs
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import VocabParallelEmbedding, casting_once
from raymega.model.loss import MISUSED_OBJECTIVE, count_misuses, watching_objectives
from raymega.model.transformer import Activations, Scores, Transformer
from raymega.optim.layerwise import OPTIMIZERS
from raymega.optim.norms import squared_norms
from raymega.parallel.mesh import Mesh, to_device
from raymega.parallel.sharding import ParamShard, ShardedModel
from raymega.parallel.spec import TensorSlice

if TYPE_CHECKING:
    from raymega.parallel.pipeline import Pipeline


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
        self.job, self.mesh, self.seed, layout = job, mesh, job.config.train.seed, job.config.layout
        self.kernels = kernels = replace(kernels or choose_kernels(job, mesh.device), tensor=mesh.tp_group)
        stages = build_stages(job, mesh.tp_group, kernels)
        self.num_parameters = count_parameters(stages)
        self.stages = {index: stages[index] for index in range(mesh.pp_group.rank, len(stages), mesh.pp_group.size)}
        blocks = {index: stage.all_blocks for index, stage in self.stages.items()}
        dtypes = (torch.promote_types(kernels.dtype, torch.float32), kernels.dtype)
        self.sharded = ShardedModel(stages, blocks, mesh, dtypes, layout.zero, keep_casts=layout.recompute != "full")
        self.shards = self.sharded.shards
        modules = (module for stage in self.stages.values() for module in stage.modules())
        self._vocabularies = [module for module in modules if isinstance(module, VocabParallelEmbedding)]
        self.optimizer = OPTIMIZERS[job.config.optim.kind](self.shards, job.config.optim, mesh.stage_group)
        self.splitter = BatchSplitter(mesh.dp_group.rank, mesh.dp_group.size, self._agree_on_micro_batch())
        self.stopwatch = Stopwatch(mesh.device)
        self._dropout = DropoutPlan(derive(self.seed, "dropout"), job.arch.hidden_size, job.arch.num_heads)
        self._pipeline = self._connect(stages) if len(stages) > 1 else None
        # Every rank of a replica loads the batch, and every rank of its last stage has the loss. One reports them.
        self._reports = mesh.tp_group.rank == 0 and mesh.pp_group.rank == mesh.pp_group.size - 1

    @property
    def model(self) -> Transformer:
        """The whole network, where there is no pipeline."""
        (model,) = self.stages.values()
        return model

    def initialise(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Load the first weights that `model.init_from` has, and draw the others."""

        def draw(shard: ParamShard) -> None:
            initialise(shard, self.seed)
            heartbeat()

        if self.job.initial_weights is not None:
            self.job.initial_weights.load(self.shards, draw, heartbeat)
        elif self.job.config.model.init_from is not None:
            raise CheckpointError(f"the checkpoints of {self.job.config.run.dir} have vanished; start the run again")
        else:
            for shard in self.shards:
                draw(shard)

    def state(self) -> dict[str, TensorSlice]:
        """Return live views of the weights and the optimizer's moments. Loading fills them in place."""
        state = {f"weights/{shard.name}": shard.piece(shard.weight) for shard in self.shards}
        for kind, moments in self.optimizer.moments.items():
            state |= {f"{kind}/{shard.name}": shard.piece(moments[shard.name]) for shard in self.shards}
        return state

    def forward_backward(
        self,
        batches: Sequence[MicroBatch],
        scale: float = 1.0,
        shared: Sequence[float] = (),
        heartbeat: Callable[[], None] = lambda: None,
    ) -> Measured:
        """Leave `scale` times the gradient of the global batch's loss in the shards.

        Collective over the world. The totals are read in the step's only wait for the device, and `shared` lets the
        caller add up its own numbers in the same message. `heartbeat` is called after each forward pass.
        """
        self.sharded.prepare()
        terms = list(batches[0].counts)
        counts = self.mesh.dp_group.sum(self._vector([sum(batch.counts[term] for batch in batches) for term in terms]))
        weights = scale / counts.clamp(min=1)
        sums = torch.zeros_like(counts)

        def forward(stage: int, number: int, carry: Activations) -> Activations:
            batch = batches[number]
            with self.stopwatch("forward"):
                output = self._forward(stage, batch, weights * (not batch.filler), carry)
            heartbeat()
            if not isinstance(output, Scores):
                return output
            if not output.objective.requires_grad:
                raise UserError("the objective of the task's head has no gradient; do not detach it")
            if not batch.filler:
                sums.add_(torch.stack([output.sums[term].detach() for term in terms]))
            return (output.objective,)

        with (
            self.stopwatch("passes"),
            casting_once(self._vocabularies),
            watching_objectives(self._vocabularies) as uses,
        ):
            if self._pipeline is not None:
                self._pipeline.run(forward, len(batches))
            for number in range(len(batches) if self._pipeline is None else 0):
                (objective,) = forward(0, number, ())
                self.sharded.before_backward(0, last=number == len(batches) - 1)
                objective.backward()
            self.sharded.complete_gradients()
        work = [sum(b.num_tokens for b in batches), sum(useful_flops(self.job.arch, b) for b in batches)]
        once = torch.cat([self._vector(work), sums, counts * (self.mesh.dp_group.rank == 0)]) * self._reports
        with self.stopwatch("totals"):
            # Negative for a fault, since a dry run reads 1 for every total.
            soundness = -count_misuses(uses).double()[None] if uses else self._vector([0.0])
            totals = self.mesh.world.sum(torch.cat([soundness, self._squared_norm()[None], once, self._vector(shared)]))
            sound, squared, tokens, flops, *rest = totals.tolist()
        if sound < 0:
            raise UserError(MISUSED_OBJECTIVE)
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
        self.sharded.prepare()
        totals, terms, predictions = self._vector([0.0]), [], dict[int, Any]()
        for batch in batches:
            terms = list(batch.counts)
            scores, sums = self._infer(batch), self._vector([0.0] * len(terms))
            if scores is not None and self._reports and not batch.filler:
                sums = torch.stack([scores.sums[term] for term in terms]).double()
                predictions.update(zip(batch.indices, scores.predictions, strict=False))
            totals = totals + torch.stack([sums, self._vector(list(batch.counts.values())) * self._reports])
        self.sharded.release()
        return _means(terms, *self.mesh.world.sum(totals).tolist()), predictions

    def _agree_on_micro_batch(self) -> int:
        """Nodes may differ, but every rank must cut a batch alike. Collective over the world."""
        own = choose_micro_batch(self.job, self.mesh, self.kernels)
        if self.job.config.layout.micro_batch != "auto":
            return own
        return round(-self.mesh.world.max(self._vector([-own])).tolist()[0])

    def _infer(self, batch: MicroBatch) -> Scores | None:
        """Pass one micro-batch down the stages. With no backward there is one order, so this needs no schedule."""
        group, weights = self.mesh.pp_group, self._vector([1.0] * len(batch.counts))
        inputs = to_inputs(batch, self.kernels, None)
        for index, stage in self.stages.items():
            rows = stage.carried_rows(inputs)
            carry = tuple(weights.new_empty(n, self.job.arch.hidden_size, dtype=self.kernels.dtype) for n in rows)
            for part in carry:
                dist.recv(part, group=group.handle, group_src=(index - 1) % group.size)
            with self.stopwatch.within("forward"):
                output = stage(inputs, dict(zip(batch.counts, weights, strict=True)), carry)
            if isinstance(output, Scores):
                return output
            for part in output:
                dist.send(part.contiguous(), group=group.handle, group_dst=(index + 1) % group.size)
        return None

    def _forward(self, stage: int, batch: MicroBatch, weights: Tensor, carry: Activations) -> Scores | Activations:
        if self.kernels.attention == "padded":
            # That kernel draws from torch's generator, so a replay on the same layout needs it reseeded.
            reseed = torch.cuda.manual_seed if self.mesh.device.type == "cuda" else torch.default_generator.manual_seed
            reseed(derive(self.seed, "fused", batch.indices.start, stage, self.mesh.tp_group.rank))
        inputs = to_inputs(batch, self.kernels, self._dropout)
        return self.stages[stage](inputs, dict(zip(batch.counts, weights, strict=True)), carry)

    def _connect(self, stages: Sequence[Transformer]) -> "Pipeline":
        from raymega.parallel.pipeline import Pipeline  # slow to import

        config, tensor = self.job.config, self.mesh.tp_group
        samples = min(self.splitter.micro_batch, -(-config.train.global_batch // self.mesh.dp_group.size))
        rows = self.kernels.rounded(samples * config.data.seq_len) // (tensor.size if tensor.splits_rows else 1)
        boundary = torch.empty(rows, self.job.arch.hidden_size, dtype=self.kernels.dtype, device=self.mesh.device)
        widths = [stage.num_carried for stage in stages]
        return Pipeline(self.mesh, widths, boundary.requires_grad_(), self.sharded.before_backward)

    def _squared_norm(self) -> Tensor:
        grads = [shard.grad for shard in self.shards if shard.owned and shard.original and shard.weight.numel()]
        return squared_norms(grads).sum() if grads else self._vector([0.0])[0]

    def _vector(self, values: Sequence[float]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.float64), self.mesh.device)
