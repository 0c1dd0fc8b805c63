"""A set of hosts, started together, that lives through any number of restarts of their ranks."""

import uuid
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray

from raymega.launch import protocol
from raymega.launch.driver.capacity import Capacity
from raymega.launch.driver.clock import AwakeClock
from raymega.launch.driver.health import Suspect
from raymega.launch.ray.mailbox import DRIVER, Envelope, Mailbox
from raymega.launch.ray.packing import pack
from raymega.launch.ray.train import Workers, start_workers
from raymega.launch.worker.main import host_main, host_name
from raymega.run.run import Run

_POLL_SECONDS = 0.25
_PLACEMENT_SECONDS = 10.0


class WorkerGroup:
    def __init__(self, run: Run, plan: Mapping[str, int], capacity: Capacity, mailbox: Mailbox, scratch: str) -> None:
        self.name, self.plan, self.capacity, self.mailbox = uuid.uuid4().hex[:8], plan, capacity, mailbox
        self._run, self._job, self._scratch = run, run.job, scratch
        self.clock = AwakeClock()
        self.hosts: dict[str, protocol.Hello] = {}
        self.lost: dict[str, str] = {}  # with the reason
        self.busy: set[str] = set()  # hosts whose last rank is not known to have ended
        self._counted_at = 0.0
        self._silence: dict[str, float] = {}  # in seconds for which the driver was awake
        selectors = [{"ray.io/node-id": node} for node, count in plan.items() for _ in range(count)]
        self._placement = ray.util.placement_group([capacity.bundle] * len(selectors), bundle_label_selector=selectors)
        self._workers: Workers | None = None

    @property
    def assembled(self) -> bool:
        return len(self.hosts.keys() | self.lost.keys()) == self._placement.bundle_count

    def assemble(self) -> tuple[bool, str] | None:
        """Work towards having every host, and on failure return whether nodes were lacking, and why."""
        if self._workers is None and self._placement.wait(_POLL_SECONDS):
            sharded = self._placement.bundle_count > self.capacity.sizing.tensor
            main = partial(host_main, self.name, self.mailbox, pack(self._job.for_workers()), sharded)
            report = partial(_report_death, self.name, self.mailbox)
            self._workers = start_workers(
                lambda: main(), self._placement, report, self._scratch, self._job.config.run.nsight
            )
        self.poll()
        waited = self.clock.now()
        if self._workers is None:
            return (True, "the room was taken, or its node is gone") if waited > _PLACEMENT_SECONDS else None
        if ray.wait([self._workers.running], timeout=0)[0]:
            try:
                return False, str(ray.get(self._workers.running))
            except ray.exceptions.RayError as error:
                return False, str(error)
        if not self.plan.keys() <= {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
            return True, "a node was lost"
        return (False, "they took too long") if waited > max(120.0, self._job.config.cluster.hang_seconds) else None

    def members(self) -> list[str]:
        """Return the hosts for the next group of ranks, in rank order; none if too few are left."""
        gone, left_out = self.capacity.leaving() | self.capacity.health.nodes_out(), self.capacity.health.left_out()
        free = [name for name, host in self.hosts.items() if host.node not in gone and not host.problem]
        free = [name for name in free if name not in self.lost and name not in self.busy]
        free = [name for name in free if self.device_of(name) not in left_out]
        plan = self.capacity.sizing.fit(Counter(self.hosts[name].node for name in free))
        by_node = {node: sorted(name for name in free if self.hosts[name].node == node) for node in plan}
        return [name for node, count in plan.items() for name in by_node[node][:count]]

    def device_of(self, name: str) -> Suspect:
        host = self.hosts[name]
        return Suspect(host.node, host.address, host.device)

    def node_of(self, name: str) -> Suspect:
        return Suspect(self.hosts[name].node, self.hosts[name].address)

    def order(self, token: str, bodies: Mapping[str, Any]) -> None:
        self.mailbox.post([(name, Envelope(DRIVER, token, body)) for name, body in bodies.items()])

    def poll(self) -> list[Envelope]:
        """Wait briefly for letters, note what they say of the hosts, and return them."""
        letters = [
            letter for letter in self.mailbox.collect(DRIVER, _POLL_SECONDS) if letter.sender.startswith(self.name)
        ]
        for sender, _, body in letters:
            if isinstance(body, protocol.Hello):
                self.hosts[sender] = body
            elif isinstance(body, protocol.Refused):
                raise body.error
            elif isinstance(body, protocol.Crashed):
                where = f" on {self.hosts[sender].address}" if sender in self.hosts else ""
                message = f"A worker{where} failed:\n{body.traceback.rstrip()}"
                self._run.recorder.warn("worker_failed", message, step=self._run.step)
                self.lose(sender, body.traceback)
            elif isinstance(body, protocol.Lost):
                self.lose(sender, body.reason)
            elif isinstance(body, protocol.Exited):
                self.busy.discard(sender)
            elif isinstance(body, protocol.Notice):
                self.capacity.doomed[self.hosts[sender].node] = body.reason
        if (elapsed := self.clock.now() - self._counted_at) > 1:
            self._counted_at += elapsed
            self.capacity.request()
            self._count_silence(elapsed)
        return letters

    def disband(self) -> None:
        if self._workers is not None:
            ray.kill(self._workers.controller)
        ray.util.remove_placement_group(self._placement)

    def lose(self, name: str, reason: str) -> None:
        self.lost.setdefault(name, reason)
        if name in self.hosts:
            self.capacity.suspect(self.hosts[name].node)

    def _count_silence(self, elapsed: float) -> None:
        """The mailbox's own count is not enough: it may have been suspended along with the driver."""
        for name, seconds in self.mailbox.silence(list(self.hosts.keys() - self.lost.keys())).items():
            self._silence[name] = min(seconds, self._silence.get(name, 0.0) + elapsed)
            if self._silence[name] > self._job.config.cluster.silence_seconds:
                self.lose(name, f"it has not answered for {seconds:.0f} s")


def _report_death(crew: str, mailbox: Mailbox, index: int, reason: str) -> None:
    mailbox.post([(DRIVER, Envelope(host_name(crew, index), "", protocol.Lost(reason)))])
