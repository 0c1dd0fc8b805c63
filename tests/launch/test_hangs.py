"""Blaming a hang on the rank that the others wait for, where their phases cannot tell."""

import pytest
import torch
import torch.distributed as dist

from raymega.config.schema import LayoutConfig
from raymega.launch.driver.hangs import RankState, find_stuck
from raymega.parallel.mesh import Mesh, count_collectives
from tests.ranks import on_ranks


def counts_when_stuck(stuck):
    """Each rank issues what it could of a sum over its tensor group and then one over its data group."""
    mesh = Mesh.build(torch.device("cpu"), LayoutConfig(tensor=2))
    if mesh.dp_group.rank != stuck // 2:
        mesh.tp_group.sum(torch.ones(1))
        dist.all_reduce(torch.ones(1), group=mesh.dp_group.handle, async_op=True)
    elif mesh.world.rank != stuck:  # behind in its data group too, but through no fault of its own
        dist.all_reduce(torch.ones(1), group=mesh.tp_group.handle, async_op=True)
    return count_collectives()


@pytest.mark.parametrize("stuck", [1, 2])
def test_the_rank_that_is_behind_and_waits_for_nobody_is_blamed(stuck):
    counts = on_ranks(4, counts_when_stuck, stuck)
    assert find_stuck({rank: RankState(own, "totals") for rank, own in enumerate(counts)}) == [stuck]


def counts_after_messages():
    group = Mesh.build(torch.device("cpu"), LayoutConfig(pipeline=3)).pp_group
    if group.rank > 0:
        dist.recv(torch.ones(1), group=group.handle, group_src=group.rank - 1)
    if group.rank < 2:
        dist.send(torch.ones(1), group=group.handle, group_dst=group.rank + 1)
    return count_collectives()


def test_a_pipeline_s_unequal_messages_blame_nobody():
    counts = on_ranks(3, counts_after_messages)
    assert find_stuck({rank: RankState(own, "totals") for rank, own in enumerate(counts)}) == [0, 1, 2]


@pytest.mark.parametrize(
    "states",
    [
        [RankState(None), RankState(None, frozen=True)],
        [RankState({"data": 3}, "forward"), RankState(None), RankState({"data": 4}, "forward")],
        [RankState({"data": 3}, "passes"), RankState({}, "forward"), RankState({"data": 4}, "passes")],
        [RankState({}, "forward", ended=True), RankState({}, "passes")],
        [RankState({}, "connecting"), RankState({}, "starting")],
    ],
)
def test_other_signs_point_to_rank_one(states):
    assert find_stuck(dict(enumerate(states))) == [1]
