"""Workers that start together, whether or not others are training meanwhile."""

from collections.abc import Mapping
from functools import partial

import ray

from raymega.launch.driver.health import Fault
from raymega.launch.protocol import Envelope, WorkerDied
from raymega.launch.ray.mailbox import Mailbox
from raymega.launch.ray.placement import bundles_per_node, create_group
from raymega.launch.ray.train import Controllers, why_given_up
from raymega.launch.worker.main import WorkerSetup, worker_main, worker_name

_PLACEMENT_SECONDS = 10.0
_MIN_STARTUP_SECONDS = 120.0


class Cohort:
    def __init__(self, setup: WorkerSetup, plan: Mapping[str, int], bundle: Mapping[str, float], now: float) -> None:
        """`plan` says how many go on each node."""
        nodes = [node for node, count in plan.items() for _ in range(count)]
        self.nodes = {worker_name(setup.cohort, index): node for index, node in enumerate(nodes)}  # by worker
        self.placement_groups = {worker: create_group([bundle], [node]) for worker, node in self.nodes.items()}
        self._setup = setup
        self._bundle = bundle
        self._began = now
        self._unplaced = list(self.placement_groups.values())
        self._result: ray.ObjectRef[str] | None = None

    def start_once_placed(self, controllers: Controllers) -> None:
        """Start the workers if each has its room. Call it until they have started; it does not wait."""
        while self._unplaced and bundles_per_node(self._unplaced[-1]):
            self._unplaced.pop()
        if self._result is None and not self._unplaced:
            setup = self._setup
            on_death = partial(_report_death, setup.cohort, setup.mailbox)
            groups = list(self.placement_groups.values())
            self._result = controllers.start_workers(lambda: worker_main(setup), groups, self._bundle, on_death)

    def fault(self, now: float, hang_seconds: float) -> Fault | None:
        """Return why the workers will never all start, or None if they still may."""
        message = "The workers did not start"
        waited = now - self._began
        if self._result is None:
            if waited > _PLACEMENT_SECONDS:
                return Fault("lost", message, "the room was taken, or its node is gone")
            return None
        if (error := why_given_up(self._result)) is not None:
            return Fault("killed", message, error)
        if not set(self.nodes.values()) <= {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
            return Fault("lost", message, "a node was lost")
        if waited > max(_MIN_STARTUP_SECONDS, hang_seconds):
            return Fault("killed", message, "they took too long")
        return None


def _report_death(cohort: str, mailbox: Mailbox, index: int, reason: str) -> None:
    """Tell the driver of a dead worker. This runs in Ray Train's controller."""
    mailbox.send_to_driver([Envelope(worker_name(cohort, index), WorkerDied(reason))])
