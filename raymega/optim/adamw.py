"""AdamW on this rank's shards."""

from collections.abc import Sequence

import torch

from raymega.config.schema import OptimConfig
from raymega.parallel.sharding import Shard


class AdamW:
    def __init__(self, shards: Sequence[Shard], config: OptimConfig) -> None:
        self.shards, self.config = shards, config
        self.moments = {
            kind: {shard.name: torch.zeros_like(shard.weight) for shard in shards} for kind in ("exp_avg", "exp_avg_sq")
        }

    def step(self, lr: float, update: int) -> None:
        """Apply update number `update`, counted from 1 without the skipped steps."""
        config = self.config
        count = torch.full((), update, dtype=torch.float32, device=self.shards[0].weight.device)
        for decay in (True, False):
            if shards := [shard for shard in self.shards if shard.spec.decay == decay and shard.weight.numel()]:
                # The kernel behind torch.optim.AdamW(fused=True), whose wrapper would import the compiler.
                torch._fused_adamw_(
                    [shard.weight for shard in shards],
                    [shard.grad for shard in shards],
                    [self.moments["exp_avg"][shard.name] for shard in shards],
                    [self.moments["exp_avg_sq"][shard.name] for shard in shards],
                    [],
                    [count] * len(shards),
                    lr=lr,
                    beta1=config.betas[0],
                    beta2=config.betas[1],
                    weight_decay=config.weight_decay if decay else 0.0,
                    eps=config.eps,
                    amsgrad=False,
                    maximize=False,
                )
