"""Keeping a run going on a Ray cluster: finding room, regrouping after faults, and growing."""

import tempfile
import time

from raymega.job.messages import Ended
from raymega.launch.driver.attempt import Attempt, Fault
from raymega.launch.driver.capacity import Capacity
from raymega.launch.driver.recovery import Recovery
from raymega.launch.driver.worker_group import WorkerGroup
from raymega.launch.ray.mailbox import Mailbox
from raymega.launch.signals import StopRequest
from raymega.run.run import Run

_SURVEY_SECONDS = 0.5
_REMINDER_SECONDS = 300.0


class Supervisor:
    def __init__(self, run: Run, capacity: Capacity, stop: StopRequest) -> None:
        self.run, self.capacity, self.stop = run, capacity, stop
        self.cluster = run.job.config.cluster
        self._plan: dict[str, int] = {}  # where the next crew goes
        self._room_since: float | None = None
        self._surveyed_at = self._backoff = 0.0
        self._recovery = Recovery(run, capacity)
        self._reason = ""  # for the pause in progress

    def supervise(self) -> None:
        mailbox, done = Mailbox(), False
        try:
            with tempfile.TemporaryDirectory(prefix="raymega-") as scratch:
                while not done:
                    crew = WorkerGroup(self.run, self._wait_for_room(), self.capacity, mailbox, scratch)
                    try:
                        done = self._assemble(crew) and self._train(crew)
                    finally:
                        crew.disband()
        finally:
            mailbox.close()
            self.capacity.withdraw()

    def _wait_for_room(self) -> dict[str, int]:
        remind_at = time.monotonic() + 2
        plan, self._plan = self._plan, {}
        while not (plan := plan or self.capacity.plan({})):
            self._check_stop()
            self.capacity.request()
            if time.monotonic() > remind_at:
                remind_at = time.monotonic() + _REMINDER_SECONDS
                self.run.recorder.warn("waiting", self._why_waiting(), step=self.run.step)
            time.sleep(_SURVEY_SECONDS)
        return plan

    def _why_waiting(self) -> str:
        sizing, health, room = self.capacity.sizing, self.capacity.health, sum(self.capacity.slots({}).values())
        each = " and ".join(f"{amount:g} {name}" for name, amount in self.capacity.bundle.items())
        together = f", in groups of {sizing.tensor} on one node" if sizing.tensor > 1 else ""
        left_out = "".join(
            f"\nLeft out for now is {suspect}: {health.reason(suspect)}." for suspect in health.left_out()
        )
        return (
            f"Waiting for nodes: the run needs {sizing.minimum} workers of {each} each{together}, and the "
            f"cluster has room for {room}. Any autoscaler is asked for {self.capacity.wanted}.{left_out}"
        )

    def _assemble(self, crew: WorkerGroup) -> bool:
        while not crew.assembled:
            self._check_stop()
            if problem := crew.assemble():
                for node in crew.plan:
                    self.capacity.suspect(node)
                fault = Fault("lost" if problem[0] else "killed", "The workers did not start", problem[1])
                self._recovery.survive(fault, crew)
                return False
        # A node on which workers cannot start still looks like room. Each try costs a restart, so they thin out.
        self._backoff = 2 * self._backoff + 30 if crew.lost else 0
        if crew.lost:
            self._recovery.survive(Fault("killed", "A worker died as it started", next(iter(crew.lost.values()))), crew)
        self._recovery.admit(crew)
        return True

    def _train(self, crew: WorkerGroup) -> bool:
        """Run groups of ranks on this crew. Return whether the run is over; if not, it needs a new crew."""
        while members := crew.members():
            self._check_stop()
            self._reason, self._room_since = "", None
            attempt = Attempt(self.run, crew, members)
            outcome = attempt.follow(lambda: self._wants_pause(attempt))  # noqa: B023
            self._recovery.has_connected |= attempt.loaded and len(members) > 1
            if isinstance(outcome, Fault):
                self._recovery.survive(outcome, crew)
            elif self.run.ended(outcome):
                return True
            elif self._reason == "grow" and len(crew.members()) <= len(members):
                break
            elif outcome.reason == "paused" and not self._reason:
                self._after_signal(outcome)
        self._plan = self.capacity.plan(crew.plan)
        return False

    def _wants_pause(self, attempt: Attempt) -> bool:
        if self.stop.requested:
            self._reason = "stop"
            self.run.recorder.event("stopping", "Saving, then stopping.", step=self.run.step)
        elif time.monotonic() - self._surveyed_at > _SURVEY_SECONDS:
            self._surveyed_at, crew = time.monotonic(), attempt.crew
            leaving = self.capacity.leaving()
            if going := {crew.hosts[name].address for name in attempt.members if crew.hosts[name].node in leaving}:
                notices = {notice for node, notice in self.capacity.doomed.items() if node in crew.plan}
                details = ", ".join([*sorted(going), *notices])
                self._pause("drain", f"A node is being taken away ({details}); saving to leave it.")
            elif attempt.loaded and (size := self._room_to_grow(attempt)):
                self._pause("grow", f"There is room for {size} workers; saving to grow.")
        return bool(self._reason)

    def _pause(self, reason: str, message: str) -> None:
        self._reason = reason
        self.run.disrupted(reason, message, planned=True)

    def _after_signal(self, ended: Ended) -> None:
        self.run.disrupted("drain", f"A worker was sent SIGTERM, and the run saved at step {ended.step}.", planned=True)

    def _room_to_grow(self, attempt: Attempt) -> int | None:
        """Return the larger size, once room for it has lasted: nodes tend to arrive in bursts."""
        sizing, size = self.capacity.sizing, len(attempt.members)
        room = sum(sizing.fit(self.capacity.slots(attempt.crew.plan)).values()) if size < sizing.maximum else 0
        if room <= size or self.run.commits.last_error:  # growing with no save would throw steps away
            self._room_since = None
            return None
        self._room_since = self._room_since or time.monotonic()
        return room if time.monotonic() - self._room_since >= self.cluster.grow_seconds + self._backoff else None

    def _check_stop(self) -> None:
        if self.stop.requested:
            raise self.run.interruption(self.stop.signal)
