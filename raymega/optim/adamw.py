"""What every optimizer has, and AdamW. They see only this rank's shards."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from raymega.config.schema import OptimConfig
from raymega.parallel.mesh import Group
from raymega.parallel.sharding import ParamShard


class Optimizer(ABC):
    """`group` is the ranks among which these parameters are divided or repeated."""

    def __init__(self, shards: Sequence[ParamShard], config: OptimConfig, group: Group) -> None:
        self.shards, self.config, self.group = shards, config, group
        self.moments = {
            kind: {shard.name: torch.zeros_like(shard.weight) for shard in shards} for kind in ("exp_avg", "exp_avg_sq")
        }

    @abstractmethod
    def step(self, lr: float, update: int) -> None:
        """Apply update number `update`, counted from 1 without the skipped steps. It may overwrite the gradients."""


class AdamW(Optimizer):
    def step(self, lr: float, update: int) -> None:
        config = self.config
        update = update if config.bias_correction else 2**60  # by then the correction is exactly 1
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
