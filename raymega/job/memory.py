"""What a rank will hold at its peak, and the largest micro-batch worth holding. Imports no torch."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raymega.job.footprint import Footprint, Stage

USABLE = 0.9  # of a device's memory; the rest is left for this model's errors
_CPU_TOKENS, _GPU_TOKENS = 2048, 16384  # larger micro-batches run no faster
_PIPELINE_FILL = 4  # micro-batches for each rank of a pipeline, which is then idle for under a fifth of a step
_CPU_RUNTIME, _GPU_RUNTIME = 300 * 2**20, 1536 * 2**20  # Python and torch; the CUDA context and NCCL's buffers
_CPU_SLACK, _GPU_SLACK = 0.2, 0.1  # the allocator's holes, as a share of what a step allocates and frees


@dataclass(frozen=True)
class Memory:
    """One rank's bytes, at the moment of a step when their sum is greatest."""

    weights: int = 0
    gathered_weights: int = 0  # whole or half-precision copies, to compute with
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    receive_buffers: int = 0
    logits: int = 0
    save_copy: int = 0  # on a GPU it lies in the host's memory, and does not count
    runtime: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Split:
    """How a step's batch is cut, as `Share` cuts it."""

    replicas: int
    count: int  # micro-batches on each
    samples: int  # in the largest

    @classmethod
    def of(cls, batch: int, replicas: int, micro_batch: int) -> "Split":
        most = -(-batch // replicas)
        count = -(-most // micro_batch)
        return cls(replicas, count, -(-most // count))


def fit_micro_batch(footprint: Footprint, replicas: int, capacity: int) -> int:
    """Return the largest worthwhile micro-batch that fits in `capacity` bytes, or 1 if none does."""
    config = footprint.config
    batch, pipeline = config.train.global_batch, config.layout.pipeline
    filling = -(-batch // replicas) // (_PIPELINE_FILL * pipeline if pipeline > 1 else 1)
    most = max(1, min(filling, (_GPU_TOKENS if footprint.gpu else _CPU_TOKENS) // config.data.seq_len))

    def overflows(size: int) -> bool:
        return peak_memory(footprint, Split.of(batch, replicas, size)).total > USABLE * capacity

    return max(1, bisect_left(range(1, most), True, key=overflows)) if overflows(most) else most


def peak_memory(footprint: Footprint, split: Split) -> Memory:
    """Return the peak of the rank that holds most."""
    ranks = (_Rank(footprint, split, number).peak() for number in range(len(footprint.ranks)))
    return max(ranks, key=lambda memory: memory.total)


class _Rank:
    def __init__(self, footprint: Footprint, split: Split, number: int) -> None:
        self.footprint, self.split, self.number, self.layout = footprint, split, number, footprint.config.layout
        self.stages: Sequence[Stage] = footprint.ranks[number]
        self.blocks = [block for stage in self.stages for block in stage.blocks]
        self.root = footprint.master * sum(stage.root for stage in self.stages)
        self.whole = footprint.master * sum(self.blocks) + self.root
        self.shard = self.whole // self.layout.replicas_per_copy(split.replicas)
        self.wrapped = split.replicas > 1
        copied = footprint.compute < footprint.master and not self.wrapped and self.layout.recompute != "full"
        self.copies = footprint.compute * sum(self.blocks) if copied else 0  # in half precision; they last all run
        self.largest = max(self.root, footprint.master * max(self.blocks, default=0))  # that FSDP moves at once

    def peak(self) -> Memory:
        footprint, split = self.footprint, self.split
        moment = max(self._first_backward(), self._last_reduction(), self._update(), key=lambda memory: memory.total)
        runtime, slack = (_GPU_RUNTIME, _GPU_SLACK) if footprint.gpu else (_CPU_RUNTIME, _CPU_SLACK)
        # The schedule allocates them for every micro-batch of the step, not only for those in flight.
        buffers = split.count * split.samples * footprint.boundary * sum(stage.carried for stage in self.stages)
        return replace(
            moment,
            weights=self.shard,
            optimizer=moment.optimizer + 2 * self.shard,
            receive_buffers=round(buffers),
            save_copy=3 * self.shard * (footprint.config.run.async_save and not footprint.gpu),
            runtime=round(runtime + slack * moment.total),
        )

    def _first_backward(self) -> Memory:
        """All activations are alive, and the gradients of the micro-batches before."""
        footprint, samples = self.footprint, self.split.samples
        kept = self._in_flight() * sum(stage.kept + stage.carried * footprint.boundary / 2 for stage in self.stages)
        last = self.number == self.layout.pipeline - 1
        logits, working = footprint.logits(samples) * last, samples * max(stage.working for stage in self.stages)
        # FSDP's buffer and gloo's copy of it, for gathering and for reducing. Once freed they stay resident, because
        # they are too large for the holes that other tensors leave in the heap. From ZeRO-2 on, every micro-batch
        # makes them anew, which was measured to double that.
        buffers = (4 if self.layout.zero >= 2 else 2) * self.largest * (self.wrapped and not footprint.gpu)
        return Memory(
            gathered_weights=round(self._gathered()) + buffers,
            gradients=self._held_gradients() + buffers,
            # The logits are gone by the time that a block's backward begins.
            activations=round(samples * kept + max(0, working - logits)),
            logits=round(logits),
        )

    def _last_reduction(self) -> Memory:
        """FSDP copies the gradients that it reduces into one buffer, and gloo copies that."""
        if not self.wrapped:
            return Memory(gathered_weights=self.copies, gradients=self.whole + self.root // 2)
        copies = 2 if self.footprint.gpu else 3
        return Memory(gathered_weights=self.root, gradients=self.shard + copies * self.largest)

    def _update(self) -> Memory:
        """The layer-wise optimizers hold the roots of all second moments at once."""
        roots = 0 if self.footprint.config.optim.kind == "adamw" else self.shard
        return Memory(gathered_weights=self.copies, gradients=self.shard, optimizer=roots)

    def _in_flight(self) -> float:
        """Return the most micro-batches that have run forward and not backward, averaged over this rank's stages."""
        count, size, stages = self.split.count, self.layout.pipeline, len(self.stages)
        if stages == 1:
            return min(count, size - self.number) if count >= size else count
        if count < size or count % (count // size):
            return count  # every forward comes before any backward
        warmup = (stages - 1) * (count // (count // size)) + 2 * (size - 1 - self.number)
        return min(count, (warmup + 1) / stages)

    def _gathered(self) -> float:
        footprint = self.footprint
        every, largest = footprint.compute * sum(self.blocks), footprint.compute * max(self.blocks, default=0)
        if self.wrapped:  # with the next block's, and the buffer that it arrives in
            return self.root + (2 * largest if self.layout.zero == 3 else every) + largest
        if footprint.compute == footprint.master:
            return 0
        return self.copies or largest  # a block that is recomputed casts its weights as it runs

    def _held_gradients(self) -> int:
        if self.split.count == 1:
            return self.root  # the loss makes the output matrix's during forward
        if self.wrapped and self.layout.zero >= 2:
            return self.shard + self.root + 2 * self.footprint.master * max(self.blocks, default=0)
        return self.whole
