"""The direct exchanges against gloo's own collectives."""

import torch
import torch.distributed as dist

from raymega.parallel.exchange import all_gather_into, reduce_scatter_into
from tests.ranks import on_ranks


def both_ways():
    size, results = dist.get_world_size(), []
    for rows in (0, 1, 5):
        whole = torch.randint(99, (size * rows, 3), generator=torch.Generator().manual_seed(dist.get_rank())).double()
        part, gathered, summed = whole[:rows].clone(), torch.empty_like(whole), torch.empty(rows, 3).double()
        all_gather_into(gathered, part, None)
        reduce_scatter_into(summed, whole, None)
        dist.all_gather(parts := [torch.empty_like(part) for _ in range(size)], part)
        dist.all_reduce(whole)
        results += [(gathered, torch.cat(parts)), (summed, whole[dist.get_rank() * rows :][:rows])]
    return results


def test_three_ranks_gather_and_scatter_as_gloo_does():
    for results in on_ranks(3, both_ways):
        assert all(torch.equal(ours, theirs) for ours, theirs in results)
