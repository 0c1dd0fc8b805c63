"""The groups of a mesh: their members and their time-outs."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from raymega.config.schema import LayoutConfig
from raymega.launch.train import train
from raymega.parallel.mesh import Mesh
from tests.ranks import on_ranks
from tests.tiny import tiny_config


def members(layout):
    mesh = Mesh.build(torch.device("cpu"), layout)
    handles = {name: getattr(mesh, f"{name}_group").handle for name in ("tp", "dp", "stage")}
    handles |= {name: mesh.replicas.get_group(name) for name in ("copy", "shard")}
    return {name: dist.get_process_group_ranks(handle) for name, handle in handles.items()}


def test_tensor_groups_are_innermost_and_neighbouring_replicas_share_a_copy():
    found = on_ranks(8, members, LayoutConfig(tensor=2, shard_size=2))[5]
    assert found == {"tp": [4, 5], "dp": [1, 3, 5, 7], "stage": [*range(8)], "copy": [1, 5], "shard": [5, 7]}


def subgroup_timeouts(config):
    train(config)
    groups = [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]
    return {group.group_desc: group._get_backend(torch.device("cpu")).options._timeout for group in groups}


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ({"pipeline": 2, "tensor": 2}, {"pipeline", "tensor", "tied"}),
        ({"pipeline": 2, "zero": 0}, {"pipeline", "data", "shard", "tied"}),
        ({"shard_size": 2}, {"copy", "shard"}),
    ],
)
def test_every_subgroup_of_a_run_has_its_time_out(corpus, tmp_path, layout, names):
    config = tiny_config(corpus, "gpt", tmp_path, layout=layout, train__steps=1, cluster__hang_seconds=1234)
    assert on_ranks(4, subgroup_timeouts, config) == [dict.fromkeys(names, timedelta(seconds=1234))] * 4
