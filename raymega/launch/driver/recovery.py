"""The answer to a fault: try again, leave a node or a GPU out, or give up."""

from collections.abc import Sequence

from raymega.errors import MEMORY_ADVICE, ConfigError, OutOfMemory, RaymegaError, TrainingError
from raymega.launch.driver.attempt import Fault
from raymega.launch.driver.capacity import Capacity
from raymega.launch.driver.health import Suspect
from raymega.launch.driver.worker_group import WorkerGroup
from raymega.run.run import Run

_ENOUGH_NODES = 3  # if this many fail and none works, the others are not tried


class Recovery:
    """Its methods raise if trying again is pointless."""

    def __init__(self, run: Run, capacity: Capacity) -> None:
        self.run, self.capacity, self.health = run, capacity, capacity.health
        self.has_connected = False  # whether several ranks have ever formed their groups
        self._faults: list[Fault] = []  # since the last step that got further than any before
        self._first_step = self._furthest = run.step
        self._passed: set[str] = set()  # nodes that have reached the data and the run folder
        self._last_resort_used = False

    def admit(self, crew: WorkerGroup) -> None:
        """Leave out the nodes of a new crew that cannot train. Their hosts have already tried several times."""
        self._note_progress()
        hosts = crew.hosts.values()
        problems = {Suspect(host.node, host.address): host.problem for host in hosts if host.problem}
        self._passed |= {host.node for host in hosts} - {suspect.node for suspect in problems}
        for suspect, problem in problems.items():
            self.health.leave_out(suspect, problem)
        if problems and self._is_hopeless(crew):
            suspect, problem = next(iter(problems.items()))
            raise ConfigError(f"{suspect} cannot train: {problem}")
        self._announce(list(problems))

    def survive(self, fault: Fault, crew: WorkerGroup) -> None:
        if (fault.out_of_memory or isinstance(fault.error, OutOfMemory)) and self.run.shrink_micro_batch():
            return
        if fault.error is not None and fault.kind != "unreachable":
            raise fault.error
        if fault.kind == "setup" and not self.has_connected:  # where it has worked, the network may only have blinked
            raise TrainingError(fault.message)
        self._note_progress()
        counted = self._count(fault)
        left_out = self._strike(fault) if fault.kind in ("hardware", "unreachable") else []
        if left_out and self._is_hopeless(crew):
            raise _give_up(fault, "since it has happened before and no other worker can take over")
        if any(self.health.is_first_time_out(suspect) for suspect in left_out):
            counted.pop()  # the next try is a different one
        else:
            self._faults.append(fault)
        if self._is_exhausted(counted) and not (left_out := self._last_resort(counted, crew)):
            count = f"{len(counted)} failures" if len(counted) > 1 else "one failure"
            raise _give_up(fault, f"after {count} with no progress")
        stack = f"\n{fault.detail}" if fault.kind == "hang" else ""
        self.run.disrupted("fault", f"{fault.message}; restarting.{stack}", cause=fault.kind, detail=fault.detail)
        self._announce(left_out)

    def _note_progress(self) -> None:
        if self.run.step > self._furthest:
            self._faults, self._furthest, self._last_resort_used = [], self.run.step, False

    def _count(self, fault: Fault) -> list[Fault]:
        """Lost nodes never use up the retries. A lost host counts after all if its node is still there: it crashed."""
        alive = self.capacity.slots({})
        return [
            each
            for each in (*self._faults, fault)
            if each.kind != "lost" or any(suspect.node in alive for suspect in each.suspects)
        ]

    def _is_exhausted(self, counted: Sequence[Fault]) -> bool:
        errors = sum(each.kind in ("error", "setup") for each in counted)
        return errors > 1 or len(counted) > self.run.job.config.cluster.max_restarts

    def _strike(self, fault: Fault) -> list[Suspect]:
        """Leave out and return the suspects that have failed before."""
        again = [suspect for suspect in fault.suspects if self.health.has_failed(suspect)]
        for suspect in fault.suspects:
            if suspect in again:
                self.health.leave_out(suspect, fault.message)
            else:
                self.health.note_failure(suspect)
        return again

    def _last_resort(self, counted: Sequence[Fault], crew: WorkerGroup) -> list[Suspect]:
        """If one worker of several died or hung every time, go on without it. A bug would move on, so only once."""
        fault = counted[-1]
        alike = all(each.kind in ("killed", "hang") and each.suspects == fault.suspects for each in counted)
        if not alike or len(counted) < 2 or len(fault.suspects) != 1 or fault.out_of_memory or self._last_resort_used:
            return []
        self.health.leave_out(fault.suspects[0], fault.message)
        if not self._has_room(crew):
            return []
        self._faults, self._last_resort_used = [], True
        return list(fault.suspects)

    def _has_room(self, crew: WorkerGroup) -> bool:
        return bool(crew.members() or self.capacity.plan(crew.plan))

    def _is_hopeless(self, crew: WorkerGroup) -> bool:
        """Whether neither another node nor waiting is likely to help, now that something was left out."""
        if self.capacity.embedded:
            return not self._has_room(crew)
        failing, trained = self.health.nodes_out(), self._furthest > self._first_step
        healthy = self._passed & self.capacity.slots({}).keys()
        if not trained:
            healthy.discard(self.capacity.driver_node)  # it sees its own disk, which says nothing about the others
        if crew.members() or healthy or not failing:
            return False
        if trained and not failing & self._passed:
            return False  # only newcomers fail
        return len(failing) >= _ENOUGH_NODES or not self._has_room(crew)

    def _announce(self, suspects: Sequence[Suspect]) -> None:
        for suspect in suspects:
            seconds = self.health.seconds_out(suspect)
            self.run.recorder.warn(
                "left_out",
                f"Leaving out {suspect}, and trying it again in {seconds:g} s: {self.health.reason(suspect)}.",
                step=self.run.step,
                node=suspect.node,
                address=suspect.address,
                device=suspect.device,
                seconds=seconds,
            )


def _give_up(fault: Fault, why: str) -> RaymegaError:
    advice = f"\n{MEMORY_ADVICE}" if fault.out_of_memory else ""
    return fault.error or TrainingError(f"{fault.message}; giving up {why}.\n{fault.detail}{advice}")
