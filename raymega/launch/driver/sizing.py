"""How many workers to put on each node. Pure arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

from raymega.config.schema import Config
from raymega.integers import round_up


def most_cpus(config: Config) -> int:
    """Return the CPUs that a run takes at its largest."""
    threads = config.cluster.threads_per_worker
    return Sizing.of(config).maximum * (1 if threads == "auto" else threads)


@dataclass(frozen=True)
class Sizing:
    minimum: int
    maximum: int
    tensor: int  # workers that must share a node
    replica: int  # workers that hold one copy of the model

    @classmethod
    def of(cls, config: Config, num_gpus: int = 0) -> "Sizing":
        """`num_gpus` is what `cluster.workers: auto` may take."""
        workers, replica = config.cluster.workers, config.layout.replica_size
        if workers == "auto":
            workers = (replica, max(replica, num_gpus))
        low, high = (workers, workers) if isinstance(workers, int) else workers
        low = round_up(low, replica)
        useful = config.train.global_batch * replica  # a replica with no sample adds nothing
        high = min(high, useful) // replica * replica
        return cls(low, max(low, high), config.layout.tensor, replica)

    def fit(self, slots: Mapping[str, int]) -> dict[str, int]:
        """Return the largest legal group that these slots allow, on the fewest nodes; empty if there is none."""
        usable = {node: count // self.tensor * self.tensor for node, count in slots.items()}
        left = min(self.maximum, sum(usable.values())) // self.replica * self.replica
        if left < self.minimum:
            return {}
        plan = {}
        for node in sorted(usable, key=lambda node: (-usable[node], node)):
            if count := min(left, usable[node]):
                plan[node] = count
                left -= count
        return plan
