"""One group of ranks, from its launch until every rank has ended."""

import signal
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from raymega.errors import RaymegaError
from raymega.job.messages import Ended, Loaded, Output
from raymega.launch import protocol
from raymega.launch.driver.hangs import RankState, find_stuck
from raymega.launch.driver.health import Suspect
from raymega.launch.driver.worker_group import WorkerGroup
from raymega.run.run import Run

_ROLL_CALL_SECONDS = 1.5
_ECHO_SECONDS = 3.0
_EXIT_SECONDS = 60.0
_STACK_SECONDS = 3.0
_MAX_GPU_THREADS = 4


@dataclass(frozen=True)
class Fault:
    kind: Literal["lost", "cut", "killed", "error", "hang", "setup", "hardware", "unreachable"]
    message: str
    detail: str = ""  # a traceback or a stack
    error: RaymegaError | None = None  # to raise as it is; at once, unless the kind is "unreachable"
    suspects: tuple[Suspect, ...] = ()
    out_of_memory: bool = False  # by the kernel's own count


class Attempt:
    def __init__(self, run: Run, crew: WorkerGroup, members: list[str]) -> None:
        self.run, self.crew, self.members, self.start = run, crew, members, run.next_start()
        self.loaded = False
        self._pids: dict[str, int] = {}
        self._ended: dict[str, Ended] = {}
        self._failed: dict[str, protocol.Failed] = {}
        self._exited: dict[str, protocol.Exited] = {}
        self._halting: set[str] = set()
        self._stacks: dict[str, str] = {}
        self._activities: dict[str, protocol.Activity] = {}
        self._now = crew.clock.now
        self._progress_at = self._now()

    def follow(self, wants_pause: Callable[[], bool]) -> Ended | Fault:
        """Run the ranks until they end or something breaks. None of them is left running on a reachable host."""
        self._launch(self.members[:1], None)
        paused = False
        while len(self._ended) < len(self.members):
            self._listen()
            if self._failed or self._exited or self.crew.lost.keys() & set(self.members):
                self._await_echoes()
                self._halt()
                return self._diagnose()
            if self._now() - self._progress_at > self.run.job.config.cluster.hang_seconds:
                fault = self._find_hung()
                self._halt()
                return fault
            if not paused and wants_pause():
                if not self.loaded:
                    self._halt()
                    return Ended("paused", self.start.progress.step)
                paused = True
                self._order(self.members, protocol.Pause())
        self._halt()
        return self._ended[self.members[0]]

    def _launch(self, names: list[str], rendezvous: tuple[str, int] | None) -> None:
        neighbours = Counter(self.crew.hosts[name].address for name in self.members)
        launches = {}
        for name in names:
            host, threads = self.crew.hosts[name], self.run.job.config.cluster.threads_per_worker
            if threads == "auto":
                threads = max(1, host.cores // neighbours[host.address])
                threads = min(threads, _MAX_GPU_THREADS) if self.crew.capacity.gpu else threads
            launches[name] = protocol.Launch(
                self.start, self.members.index(name), len(self.members), threads, rendezvous
            )
        self.crew.busy.update(names)
        self.crew.order(self.start.token, launches)

    def _listen(self, launching: bool = True) -> None:
        for sender, token, body in self.crew.poll():
            if token != self.start.token:
                continue
            if isinstance(body, protocol.Listening):
                self._launch(self.members[1:] if launching else [], body.rendezvous)
            elif isinstance(body, protocol.Launched):
                self._pids[sender] = body.pid
            elif isinstance(body, Ended):
                self._ended[sender] = body
            elif isinstance(body, protocol.Failed):
                self._failed[sender] = body
            elif isinstance(body, protocol.Exited):
                self._exited[sender] = body
            elif isinstance(body, protocol.Halting):
                self._halting.add(sender)
            elif isinstance(body, Output):
                self.run.handle(body)
                continue  # a rank that is stuck may well print
            elif isinstance(body, protocol.Stack):
                self._stacks[sender] = body.text
            elif isinstance(body, protocol.Activity):
                self._activities[sender] = body
            else:
                if isinstance(body, Loaded):
                    self.loaded, self.run.ranks = True, [self._where(name) for name in self.members]
                self.run.handle(body)
            self._progress_at = self._now()

    def _await_echoes(self) -> None:
        """Before a node or a GPU is blamed, give the other ranks a moment to fail in the same way."""
        if self._failed_by("hardware", "unreachable"):
            deadline = self._now() + _ECHO_SECONDS
            while len(self._failed.keys() | self._exited.keys()) < len(self.members) and self._now() < deadline:
                self._listen()

    def _failed_by(self, *causes: str) -> list[str]:
        return [name for name, failed in self._failed.items() if failed.cause in causes]

    def _halt(self) -> None:
        """A host that does not answer at once is left out of the next group, if the rest can form one."""
        self._order(self.members, protocol.Halt())
        began = self._now()
        while silent := self.crew.busy & set(self.members) - self.crew.lost.keys():
            waited = self._now() - began
            if waited > _ROLL_CALL_SECONDS and not silent & self._halting and self.crew.members():
                for name in silent:
                    self.crew.capacity.suspect(self.crew.hosts[name].node)
                return
            for name in silent if waited > _EXIT_SECONDS else ():
                self.crew.lose(name, "its rank cannot be killed")
            self._listen(launching=False)

    def _diagnose(self) -> Fault:
        if fault := self._exception() or self._death():
            return fault
        name, failed = next(iter(self._failed.items()))
        if failed.cause == "setup":
            return Fault("setup", f"{self._who(name)} found that {failed.summary}", failed.traceback)
        return Fault("cut", f"{self._who(name)} lost touch with its peers", failed.traceback)

    def _exception(self) -> Fault | None:
        """Return the gravest that a rank raised of its own accord."""
        if names := self._failed_by("final"):
            return self._raised(names[0])
        if names := self._failed_by("hardware"):
            return replace(self._raised(names[0]), kind="hardware", suspects=tuple(map(self.crew.device_of, names)))
        if names := self._failed_by("unreachable"):
            nodes = tuple(dict.fromkeys(map(self.crew.node_of, names)))
            return replace(self._raised(names[0]), kind="unreachable", suspects=nodes)
        if names := self._failed_by("builder"):
            exited = self._exited.get(names[0])
            return replace(self._raised(names[0]), out_of_memory=exited is not None and exited.out_of_memory)
        return self._raised(names[0]) if (names := self._failed_by("error")) else None

    def _raised(self, name: str) -> Fault:
        failed = self._failed[name]
        return Fault("error", f"{self._who(name)} raised {failed.summary}", failed.traceback, failed.error)

    def _death(self) -> Fault | None:
        for name in self.members:
            if name in self.crew.lost or name in self.crew.busy:
                message = f"{self._who(name)} was lost with its worker or node"
                return Fault("lost", message, self.crew.lost.get(name, ""), suspects=(self.crew.node_of(name),))
        # NCCL raises nothing when a peer dies. Its watchdog aborts the survivors, who may be quicker to end.
        for name, exited in sorted(self._exited.items(), key=lambda item: item[1].code == -signal.SIGABRT):
            if not exited.halted:
                how = f"status {exited.code}" if exited.code >= 0 else signal.Signals(-exited.code).name
                memory = exited.out_of_memory and exited.code == -signal.SIGKILL
                message = f"{self._who(name)} ended with {how}" + (", for lack of memory" if memory else "")
                suspects = (self.crew.device_of(name),) if len(self.members) > 1 else ()
                return Fault("killed", message, exited.output, suspects=suspects, out_of_memory=memory)
        return None

    def _find_hung(self) -> Fault:
        states = self._inspect()
        stuck = find_stuck(states) or [0]
        duration = f"for {self.run.job.config.cluster.hang_seconds:g} s (cluster.hang_seconds)"
        message = f"{self._who(self.members[stuck[0]])} has hung {duration}"
        if len(stuck) == len(self.members) > 1:
            message = f"All ranks have hung {duration}, and none is behind the others"
        elif len(stuck) > 1:
            message += f", or is waiting for one of ranks {stuck[1:]}"
        stack = self._stacks.get(self.members[stuck[0]]) or "The process is frozen, and gave no stack."
        suspects = tuple(self.crew.device_of(self.members[rank]) for rank in stuck) if len(self.members) > 1 else ()
        return Fault("hang", message, stack, suspects=suspects)

    def _inspect(self) -> dict[int, RankState]:
        """Return what each rank that was launched is doing."""
        launched = [name for name in self.members if name in self._pids]
        self._order(launched, protocol.Inspect())
        deadline = self._now() + _STACK_SECONDS
        while set(launched) - (self._stacks.keys() & self._activities.keys()) and self._now() < deadline:
            self._listen()
        return {self.members.index(name): self._state(name) for name in launched}

    def _state(self, name: str) -> RankState:
        ended = name in self._ended
        if activity := self._activities.get(name):
            return RankState(activity.collectives, activity.phase, ended=ended)
        return RankState(None, frozen=not self._stacks.get(name), ended=ended)

    def _order(self, names: Iterable[str], body: Any) -> None:
        self.crew.order(self.start.token, dict.fromkeys(names, body))

    def _where(self, name: str) -> dict[str, Any]:
        host = self.crew.hosts[name]
        return {"address": host.address, "node": host.node, "pid": self._pids.get(name), "worker_pid": host.pid}

    def _who(self, name: str) -> str:
        return (
            f"Rank {self.members.index(name)} (process {self._pids.get(name, '?')} on {self.crew.hosts[name].address})"
        )
