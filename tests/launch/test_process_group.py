"""Setting up gloo and NCCL, and telling their errors apart."""

import os
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from raymega.engine.failures import is_secondary
from raymega.launch.rank.network import use_interface_of
from raymega.launch.rank.process_group import SetupError, init_process_group, setting_up
from raymega.launch.ray.isolation import PRIVACY_SETTINGS
from tests.ranks import in_another_process


@pytest.fixture
def second_network(tmp_path):
    with (
        patch.dict(os.environ, {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}, clear=True),
        patch("psutil.net_if_addrs") as interfaces,
    ):
        interfaces.return_value = {
            name: [type("Entry", (), {"address": address})] for name, address in [("eth1", "a"), ("eth10", "b")]
        }
        yield


def test_both_backends_get_exactly_the_node_s_interface(second_network):
    use_interface_of("a")
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]) == ("eth1", "=eth1")


def test_the_user_s_interface_stands(second_network, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib\n")
    use_interface_of("a")
    assert "NCCL_SOCKET_IFNAME" not in os.environ
    (tmp_path / "nccl.conf").unlink()
    os.environ.update({"NCCL_SOCKET_IFNAME": "^docker"} | PRIVACY_SETTINGS)
    use_interface_of("a")
    assert os.environ["NCCL_SOCKET_IFNAME"] == "^docker"


def test_nccl_is_bound_to_its_device():
    device, timeout = torch.device("cuda", 3), timedelta(seconds=5)
    with patch.object(dist, "init_process_group", autospec=True) as init:
        init_process_group(device, timeout)
    init.assert_called_once_with("nccl", timeout=timeout, device_id=device)


def join_on_a_missing_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
    with setting_up():
        init_process_group(torch.device("cpu"), timedelta(seconds=60), store=dist.HashStore(), rank=0, world_size=1)


def test_a_missing_interface_is_a_mistake_in_the_setup():
    with pytest.raises(SetupError, match=r"(?s)nowhere0.*GLOO_SOCKET_IFNAME"):
        in_another_process(join_on_a_missing_interface)


@pytest.mark.parametrize(
    ("error", "secondary"),
    [
        (dist.DistBackendError("NCCL error in: NCCLUtils.cpp\nncclRemoteError: A call failed"), True),
        (dist.DistBackendError("NCCL error in: NCCLUtils.cpp\nncclInvalidUsage: This usually reflects"), False),
        (dist.DistNetworkError("Failed to recv"), True),
        (RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer"), True),
        (RuntimeError("Distributed package doesn't have NCCL built in"), False),
        (ChildProcessError("the process that builds batches ended with SIGKILL"), False),
    ],
)
def test_only_a_broken_connection_points_to_a_peer(error, secondary):
    assert is_secondary(error) == secondary
