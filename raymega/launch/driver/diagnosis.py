"""Finding the root cause when a group of ranks breaks. One failure usually makes every other rank fail too."""

import signal
from dataclasses import dataclass, field, replace

from raymega.job.messages import Ended
from raymega.launch.driver.hangs import RankState, find_stuck
from raymega.launch.driver.health import Fault, Suspect
from raymega.launch.driver.worker_group import WorkerGroup
from raymega.launch.protocol import RankActivity, RankExited, RankFailed


@dataclass
class RankReports:
    """What the driver has heard about a group's ranks, by worker, in the order of arrival."""

    pids: dict[str, int] = field(default_factory=dict)
    ended: dict[str, Ended] = field(default_factory=dict)
    failed: dict[str, RankFailed] = field(default_factory=dict)
    exited: dict[str, RankExited] = field(default_factory=dict)
    stacks: dict[str, str] = field(default_factory=dict)
    activities: dict[str, RankActivity] = field(default_factory=dict)

    def failed_by(self, *causes: str) -> list[str]:
        return [worker for worker, failure in self.failed.items() if failure.cause in causes]


@dataclass(frozen=True)
class Diagnosis:
    workers: WorkerGroup
    members: list[str]  # the worker of each rank
    reports: RankReports

    def of_failure(self) -> Fault:
        """Return the likeliest cause. A broken collective comes last, since it follows from any of the others."""
        return self._own_exception() or self._lost_worker() or self._dead_rank() or self._broken_collective()

    def of_hang(self, hang_seconds: float) -> Fault:
        started = [rank for rank, worker in enumerate(self.members) if worker in self.reports.pids]
        stuck = find_stuck({rank: self._state(self.members[rank]) for rank in started}) or [0]
        worker = self.members[stuck[0]]
        duration = f"for {hang_seconds:g} s (cluster.hang_seconds)"
        message = f"{self._describe(worker)} has hung {duration}"
        if len(stuck) == len(self.members) > 1:
            message = f"All ranks have hung {duration}, and none is behind the others"
        elif len(stuck) > 1:
            message += f", or is waiting for one of ranks {stuck[1:]}"
        stack = self.reports.stacks.get(worker) or "The process is frozen, and gave no stack."
        return Fault("hang", message, stack, suspects=self._suspect_devices([self.members[rank] for rank in stuck]))

    def _own_exception(self) -> Fault | None:
        """Return the gravest exception that a rank raised and that no peer caused."""
        if failed := self.reports.failed_by("final"):
            return self._raised(failed[0])
        if failed := self.reports.failed_by("hardware"):
            devices = tuple(map(self.workers.device_of, failed))
            return replace(self._raised(failed[0]), kind="hardware", suspects=devices)
        if failed := self.reports.failed_by("unreachable"):
            nodes = tuple(dict.fromkeys(map(self.workers.node_of, failed)))
            return replace(self._raised(failed[0]), kind="unreachable", suspects=nodes)
        if failed := self.reports.failed_by("builder"):
            exited = self.reports.exited.get(failed[0])
            return replace(self._raised(failed[0]), out_of_memory=exited is not None and exited.out_of_memory)
        if failed := self.reports.failed_by("error"):
            return self._raised(failed[0])
        return None

    def _raised(self, worker: str) -> Fault:
        failure = self.reports.failed[worker]
        return Fault("error", f"{self._describe(worker)} raised {failure.summary}", failure.traceback, failure.error)

    def _lost_worker(self) -> Fault | None:
        for worker in self.members:
            if worker in self.workers.lost or worker in self.workers.busy:  # busy: it did not answer `KillRank`
                message = f"{self._describe(worker)} was lost with its worker or node"
                reason = self.workers.lost.get(worker, "")
                return Fault("lost", message, reason, suspects=(self.workers.node_of(worker),))
        return None

    def _dead_rank(self) -> Fault | None:
        # NCCL raises nothing when a peer dies. Its watchdog aborts the survivors, who may be quicker to exit.
        aborted_last = sorted(self.reports.exited.items(), key=lambda item: item[1].code == -signal.SIGABRT)
        for worker, exited in aborted_last:
            if exited.killed_on_request:
                continue
            how = f"status {exited.code}" if exited.code >= 0 else signal.Signals(-exited.code).name
            message = f"{self._describe(worker)} ended with {how}"
            out_of_memory = exited.out_of_memory and exited.code == -signal.SIGKILL
            if out_of_memory:
                message += ", for lack of memory"
            suspects = self._suspect_devices([worker])
            return Fault("killed", message, exited.output, suspects=suspects, out_of_memory=out_of_memory)
        return None

    def _broken_collective(self) -> Fault:
        worker, failure = next(iter(self.reports.failed.items()))
        if failure.cause == "setup":
            return Fault("setup", f"{self._describe(worker)} found that {failure.summary}", failure.traceback)
        return Fault("cut", f"{self._describe(worker)} lost touch with its peers", failure.traceback)

    def _suspect_devices(self, workers: list[str]) -> tuple[Suspect, ...]:
        """A device is suspected only if there are other ranks to compare it with."""
        return tuple(map(self.workers.device_of, workers)) if len(self.members) > 1 else ()

    def _state(self, worker: str) -> RankState:
        ended = worker in self.reports.ended
        if activity := self.reports.activities.get(worker):
            return RankState(activity.collectives, activity.phase, ended=ended)
        return RankState(None, frozen=not self.reports.stacks.get(worker), ended=ended)

    def _describe(self, worker: str) -> str:
        pid = self.reports.pids.get(worker, "?")
        return f"Rank {self.members.index(worker)} (process {pid} on {self.workers.info[worker].address})"
