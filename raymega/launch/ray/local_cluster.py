"""A throw-away Ray cluster of several nodes on this machine, whose nodes can be added, drained and killed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raymega.launch.ray.isolation import isolated_ray, ray_environment
from raymega.launch.ray.session import ray_session

_OBJECT_STORE_BYTES = 100 * 2**20


class LocalCluster:
    def __init__(self) -> None:
        from ray.cluster_utils import Cluster

        self._cluster = Cluster(shutdown_at_exit=False)
        self._nodes: dict[str, Any] = {}
        self._start(0)  # the head, which takes no workers

    @property
    def address(self) -> str:
        return self._cluster.address

    def add_node(self, num_cpus: int) -> str:
        node = self._start(num_cpus)
        self._nodes[node.node_id] = node
        return node.node_id

    def kill_node(self, node_id: str) -> None:
        """End it with no warning, and without telling the head."""
        node = self._nodes.pop(node_id)
        self._cluster.worker_nodes.remove(node)
        node.kill_all_processes(check_alive=False, allow_graceful=False)

    def drain_node(self, node_id: str, seconds: float) -> None:
        """Give the notice that an autoscaler gives before a spot node is taken back."""
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]

        deadline_ms = int(1000 * (time.time() + seconds))
        GcsClient(address=self.address).drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "rehearsal", deadline_ms)

    def _start(self, num_cpus: int) -> Any:
        options = {"num_gpus": 0, "object_store_memory": _OBJECT_STORE_BYTES, "include_dashboard": False}
        return self._cluster.add_node(wait=False, num_cpus=num_cpus, **options)


@contextmanager
def local_cluster() -> Iterator[LocalCluster]:
    """Start a head, as isolated as the embedded Ray, and connect this process to it."""
    with isolated_ray():
        cluster = LocalCluster()
        with ray_environment({"RAY_ADDRESS": cluster.address}), ray_session():
            yield cluster
