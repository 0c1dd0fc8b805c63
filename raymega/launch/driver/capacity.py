"""What the cluster can offer a run, and asking it for more."""

import time
import uuid
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node, state
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.data._internal.stats import get_or_create_stats_actor

from raymega.config.schema import Config
from raymega.errors import ConfigError
from raymega.job.kernels import check_device
from raymega.launch.driver.admission import Ceiling, refuse_oversized, slots_in
from raymega.launch.driver.autoscaler import Growth, find_growth, present_nodes
from raymega.launch.driver.health import Health
from raymega.launch.driver.sizing import Sizing

_REQUEST_SECONDS = 10.0


class Capacity:
    def __init__(self, config: Config, embedded: bool) -> None:
        self.embedded, self._requester, self._requested_at = embedded, f"raymega-{uuid.uuid4().hex}", -_REQUEST_SECONDS
        self._coordinator: Any = None
        self._suspects: dict[str, ray.ObjectRef] = {}
        self.health = Health()
        self.driver_node: str = ray.get_runtime_context().get_node_id()
        self._withheld = 0  # the workers that would fit on what is left out
        self.doomed: dict[str, str] = {}  # the cloud's notice, for each node that has one
        self._growth: Growth = "none" if embedded else find_growth()
        self._fixed_size = isinstance(config.cluster.workers, int)
        num_gpus = int(ray.cluster_resources().get("GPU", 0))
        device, threads = config.cluster.device, config.cluster.threads_per_worker
        self.gpu = any(ceiling.has_gpus for ceiling in self._ceilings()) if device == "auto" else device == "cuda"
        if self.gpu and embedded and not num_gpus:
            raise ConfigError("cluster.device=cuda, but this machine has no GPU; set cluster.device=cpu")
        check_device(config, self.gpu)
        self.bundle = {"CPU": 1.0 if threads == "auto" else float(threads)} | ({"GPU": 1.0} if self.gpu else {})
        # The most that the cluster can ever hold; what its nodes hold now, if no autoscaler's limits are known.
        self.most_workers = max(ceiling.workers(self.bundle, config.layout.tensor) for ceiling in self._ceilings())
        self.sizing = Sizing.of(config, max(num_gpus, self.most_workers) if self.gpu else 0)
        if embedded and not self.sizing.fit({"": self._slots(ray.cluster_resources())}):
            raise ConfigError(
                f"the run needs {self.sizing.minimum} GPUs, and this machine has {num_gpus}; "
                "lower cluster.workers or layout.tensor, or run it on a cluster"
            )

    @property
    def wanted(self) -> int:
        """The workers to ask for. Ray's newer autoscaler starts no node for a request that it cannot meet in full."""
        limit = self.most_workers if isinstance(self._growth, Ceiling) else self.sizing.maximum
        return min(self.sizing.maximum + self._withheld, limit)

    def admit(self, resumed: bool) -> None:
        """Refuse a run that can never fit. With no autoscaler, an elastic or resumed one waits for more nodes."""
        if self.most_workers >= self.sizing.minimum:
            return
        if isinstance(self._growth, Ceiling):
            refuse_oversized(self.sizing, self.bundle, self._growth, autoscaled=True)
        elif self._growth == "none" and self._fixed_size and not resumed:
            refuse_oversized(self.sizing, self.bundle, present_nodes(), autoscaled=False)

    def slots(self, held: Mapping[str, int]) -> dict[str, int]:
        """Return how many workers each usable node could take, once the run gave up the `held` ones."""
        answered, _ = ray.wait(list(self._suspects.values()), num_returns=len(self._suspects), timeout=0)
        self._suspects = {node: ask for node, ask in self._suspects.items() if not (ask in answered and _is_true(ask))}
        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        free, leaving = available_resources_per_node(), self.leaving()
        nodes_out, devices_out = self.health.nodes_out(), self.health.devices_out()
        usable, self._withheld = {}, 0
        for node, total in alive.items():
            if node in nodes_out:
                self._withheld += self._slots(total)
            elif node not in self._suspects and node not in leaving:
                room = min(self._slots(total), self._slots(free.get(node, {})) + held.get(node, 0))
                usable[node] = max(0, room - devices_out[node])
                self._withheld += devices_out[node]
        return usable

    def plan(self, held: Mapping[str, int]) -> dict[str, int]:
        """Return how many hosts to start on each node; none if the run does not fit.

        Ray chooses a host's GPU. So a node gets a spare host for each GPU that is left out, and the one that is given
        that GPU stays idle.
        """
        plan, spares = self.sizing.fit(self.slots(held)), self.health.devices_out()
        return {node: count + spares[node] for node, count in plan.items()}

    def leaving(self) -> set[str]:
        return self.doomed.keys() | state.get_draining_nodes().keys()

    def suspect(self, node: str) -> None:
        """Count nothing on a node until it answers. Ray takes many seconds to declare one dead."""
        if node not in self._suspects:
            ask: Any = ray.remote(num_cpus=0, max_retries=-1, label_selector={"ray.io/node-id": node})(lambda: True)
            self._suspects[node] = ask.remote()

    def request(self) -> None:
        """Keep the autoscaler asked for the maximum. Ray Data's coordinator would overwrite a direct request."""
        if self.embedded or time.monotonic() - self._requested_at < _REQUEST_SECONDS:
            return
        self._requested_at = time.monotonic()
        if self._coordinator is None:
            self._coordinator = get_or_create_autoscaling_coordinator()
            # This actor lives for ever on the node that first uses Ray Data. A worker's would never be released.
            get_or_create_stats_actor()
        group = {name: amount * self.sizing.tensor for name, amount in self.bundle.items()}
        self._coordinator.request_resources.remote(
            requester_id=self._requester,
            resources=[group] * (self.wanted // self.sizing.tensor),
            expire_after_s=6 * _REQUEST_SECONDS,
        )

    def withdraw(self) -> None:
        if self._coordinator is not None:
            ray.wait([self._coordinator.cancel_request.remote(requester_id=self._requester)], timeout=5)

    def _slots(self, resources: Mapping[str, float]) -> int:
        return slots_in(resources, self.bundle)

    def _ceilings(self) -> list[Ceiling]:
        """Nodes that were added by hand can exceed the autoscaler's limits."""
        return [present_nodes(), *([self._growth] if isinstance(self._growth, Ceiling) else [])]


def _is_true(answer: ray.ObjectRef) -> bool:
    try:
        return bool(ray.get(answer))
    except ray.exceptions.RayError:
        return False
