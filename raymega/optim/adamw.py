"""AdamW."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from raymega.optim.optimizer import Optimizer
from raymega.optim.spec import lr_factor
from raymega.parallel.parameters import ParamShard


class AdamW(Optimizer):
    def step(self, lr: float, update: int) -> None:
        self.step_shards(self.shards, lr, update)

    def step_shards(self, chosen: Sequence[ParamShard], lr: float, update: int) -> None:
        config = self.config
        if not config.bias_correction:
            update = 2**60  # by then the correction is exactly 1
        count = torch.full((), update, dtype=torch.float32, device=self.shards[0].weight.device)
        groups = defaultdict(list)
        for shard in chosen:
            if shard.weight.numel():
                groups[shard.spec.decay, lr_factor(shard.spec, config.lr_factors)].append(shard)
        for (decay, factor), shards in groups.items():
            # The kernel behind torch.optim.AdamW(fused=True), whose wrapper would import the compiler.
            torch._fused_adamw_(
                [shard.weight for shard in shards],
                [shard.grad for shard in shards],
                [self.state["exp_avg"][shard.name] for shard in shards],
                [self.state["exp_avg_sq"][shard.name] for shard in shards],
                [],
                [count] * len(shards),
                lr=lr * factor,
                beta1=config.betas[0],
                beta2=config.betas[1],
                weight_decay=config.weight_decay / factor if decay else 0.0,
                eps=config.eps,
                amsgrad=False,
                maximize=False,
            )
