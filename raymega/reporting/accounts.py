"""Where a run's worker time went, what each incident cost, and how often it should save."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from raymega.reporting.history import History
from raymega.tracking.reporter import Record
from raymega.tracking.status_file import HALTS

USES = ("training", "data", "evaluation", "saving", "starting", "repeated", "restarting", "other")
_FAILURES = ("fault", "driver lost")  # these come with no warning, so only a checkpoint limits what they cost
_SPIKE_WINDOW, _SPIKE_SIGMAS, _MOST_SPIKES = 30, 6.0, 5


@dataclass(frozen=True)
class Incident:
    """Whatever came between one group of ranks and the next."""

    kind: str
    message: str
    time: float
    step: int
    workers_before: int
    workers_after: int | None  # None if no ranks have started since
    repeated_steps: int
    idle_seconds: float  # with a driver, and no training
    offline_seconds: float  # with no driver, and so no workers
    useful_worker_seconds: float  # in the steps that stand, since the start before
    lost_worker_seconds: float  # in repeated steps, and idle


@dataclass(frozen=True)
class Interval:
    """Young's optimum: the square root of twice the stall of a save times the mean time between failures."""

    seconds: float
    steps: int
    failures: int
    seconds_between_failures: float
    stall_seconds: float
    write_seconds: float  # one save cannot begin before the last has ended


@dataclass(frozen=True)
class Accounts:
    worker_seconds: dict[str, float]  # by use
    incidents: list[Incident]
    seconds: float  # while there were ranks
    interval: Interval | None  # None with no failure, or no save, to go by
    spikes: list[int]  # steps


def settle(history: History) -> Accounts:
    events, uses, incidents, seconds = history.events, dict.fromkeys(USES, 0.0), list[Incident](), 0.0
    held = 0.0  # worker-seconds with ranks
    places = [place for place, event in enumerate(events) if event["event"] == "start"]
    # The steps of a start stand up to the lowest step that a later start went back to.
    limits = list(accumulate([math.inf, *(events[place]["step"] for place in places[:0:-1])], min))[::-1]
    for (first, stop), limit in zip(pairwise([*places, len(events)]), limits, strict=False):
        stint = _Stint(history, events[first], events[first + 1 : stop], events[stop : stop + 1], limit)
        for use, used in stint.uses().items():
            uses[use] += float(used)
        seconds, held = seconds + stint.seconds, held + stint.seconds * stint.start["workers"]
        incidents += filter(None, [stint.incident()])
    uses["other"] = max(0.0, held - sum(used for use, used in uses.items() if use != "restarting"))
    if opened := [event for event in events[: places[0] if places else 0] if event["event"] == "open"]:
        uses["starting"] = (events[places[0]]["time"] - opened[-1]["time"]) * events[places[0]]["workers"]
    return Accounts(uses, incidents, seconds, _interval(history, incidents, seconds), find_spikes(history))


class _Stint:
    """One group of ranks, with the events up to the start of the next. Lines go by step, since clocks differ."""

    def __init__(self, history: History, start: Record, events: list[Record], after: list[Record], limit: float):
        self.start, self.events, self.next = start, events, after[0] if after else None
        own = (history.steps["step"] > start["step"]) & (history.steps["step"] <= limit)
        self.steps = {key: column[own] for key, column in history.steps.items()}
        self.evaluations = [record for record in history.evaluations if start["step"] < record["step"] <= limit]
        self.opens = [event for event in events if event["event"] == "open"]
        same_driver = events[: events.index(self.opens[0])] if self.opens else events
        halts = [event for event in same_driver if event["event"] in HALTS]
        self.halt = min(halts, key=lambda event: event["event"] != "fault", default=None)  # a drain may end in one
        self.end = next((event for event in same_driver if event["event"] == "end"), None)
        self.last_heard = max(
            start["time"],
            self.steps["time"].max(initial=0).item(),
            (self.next or {}).get("lost_until") or 0,
            *(record["time"] for record in self.evaluations),
            # Of steps that a later rollback took from the record, only these are left.
            *(event["time"] for event in same_driver if event["event"] == "checkpoint" and event["step"] > limit),
        )
        self.repeated_steps = self.next["lost_steps"] if self.next else 0
        self.repeated = self.next["lost_worker_seconds"] if self.next else 0.0
        pulse = self.opens[0] if self.opens and self.end is None else {}  # what the next driver found
        if self.next and not self.halt and pulse.get("last_step", 0) > self.next["step"] + self.repeated_steps:
            self.repeated_steps = pulse["last_step"] - self.next["step"]
            self.repeated += max(0.0, pulse["last_heard"] - self.last_heard) * start["workers"]
            self.last_heard = max(self.last_heard, pulse["last_heard"])
        orderly = self.end is not None and (self.halt is None or self.halt["event"] == "stopping")
        self.until = self.end["time"] if self.end and orderly else self.last_heard
        self.seconds = self.until - start["time"]
        self.left_at = max([self.until, pulse.get("last_heard", 0), *(event["time"] for event in same_driver)])

    def uses(self) -> dict[str, float]:
        workers, waiting = self.start["workers"], self.steps["data_seconds"].sum()
        saves = [event for event in self.events if event["event"] == "checkpoint"]
        if self.until == self.last_heard:  # a save after the last step is a part of the restart
            last = self.start["step"] + len(self.steps["step"]) + self.repeated_steps
            saves = [save for save in saves if save["step"] < last]
        used = {
            "training": workers * (self.steps["seconds"].sum() - waiting),
            "data": workers * waiting,
            "evaluation": workers * sum(record["eval_seconds"] for record in self.evaluations),
            "saving": workers * sum(save["stall_seconds"] for save in saves),
            "repeated": self.repeated,
        }
        return used | {"restarting": self._gap()[0] * (self.next or self.start)["workers"]}

    def incident(self) -> Incident | None:
        if self.halt is not None and self.halt["event"] != "stopping":
            kind, cause = self.halt["event"], self.halt
        elif self.end is not None and (self.next is not None or self.end["status"] == "failed"):
            kind, cause = self.end["status"], self.end
        elif self.end is None and self.opens:
            kind, cause = "driver lost", {"message": "The driver died, or was killed.", "time": self.left_at}
        else:
            return None
        (idle, offline), uses = self._gap(), self.uses()
        repeated = self.repeated_steps
        return Incident(
            kind=kind,
            message=f"{cause['message']} {cause.get('error', '')}".strip().partition("\n")[0],
            time=cause["time"],
            step=self.next["step"] + repeated
            if self.next
            else cause.get("step", self.start["step"] + len(self.steps["step"])),
            workers_before=self.start["workers"],
            workers_after=self.next["workers"] if self.next else None,
            repeated_steps=repeated,
            idle_seconds=idle,
            offline_seconds=offline,
            useful_worker_seconds=float(uses["training"] + uses["data"]),
            lost_worker_seconds=uses["repeated"] + uses["restarting"],
        )

    def _gap(self) -> tuple[float, float]:
        """Return the seconds until the next start that passed with a driver, and with none."""
        if self.next is None:
            return self.left_at - self.until if self.halt else 0.0, 0.0
        offline = max(0.0, self.opens[-1]["time"] - self.left_at) if self.opens else 0.0
        return max(0.0, self.next["time"] - self.until - offline), offline


def _interval(history: History, incidents: list[Incident], seconds: float) -> Interval | None:
    failures, saves = sum(incident.kind in _FAILURES for incident in incidents), history.of_kind("checkpoint")
    if not failures or not saves or not history.last_step:
        return None
    stall, write = (float(np.median([save[key] for save in saves])) for key in ("stall_seconds", "seconds"))
    best = max(math.sqrt(2 * stall * seconds / failures), write)
    steps = max(1, round(best / np.median(history.steps["seconds"])))
    return Interval(best, steps, failures, seconds / failures, stall, write)


def find_spikes(history: History) -> list[int]:
    """Return the steps at which the loss jumped furthest above the steps just before, in order."""
    finite = np.isfinite(history.steps["loss"])
    steps, loss = history.steps["step"][finite], history.steps["loss"][finite]
    if len(loss) <= _SPIKE_WINDOW:
        return []
    mean, square = (
        np.convolve(values[:-1], np.ones(_SPIKE_WINDOW) / _SPIKE_WINDOW, "valid") for values in (loss, loss**2)
    )
    sigmas = (loss[_SPIKE_WINDOW:] - mean) / np.sqrt(np.maximum(square - mean**2, 1e-12))
    above = sigmas > _SPIKE_SIGMAS
    onsets = np.flatnonzero(above & ~np.r_[False, above[:-1]])
    highest = onsets[np.argsort(-sigmas[onsets])[:_MOST_SPIKES]]
    return sorted(steps[_SPIKE_WINDOW + highest].astype(int).tolist())
