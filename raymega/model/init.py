"""Initial weights that are the same on any layout."""

import torch

from raymega.keys import derive
from raymega.parallel.sharding import ParamShard


def initialise(shard: ParamShard, seed: int) -> None:
    """Draw the whole tensor from a generator keyed by its name, and keep this rank's box of it."""
    spec, piece = shard.spec, shard.piece(shard.weight)
    if spec.std and piece.data.numel():
        generator = torch.Generator().manual_seed(derive(seed, "weights", shard.name))
        whole = torch.empty(spec.shape, dtype=torch.float32).normal_(spec.mean, spec.std, generator=generator)
        piece.data.copy_(whole[piece.box])
    else:
        piece.data.fill_(spec.mean)
