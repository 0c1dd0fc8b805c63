"""Deciding whether a step's update is applied. Every rank decides alike, from the same global numbers."""

import math
import statistics
from dataclasses import dataclass, replace

from raymega.config.schema import Config
from raymega.errors import Diverged
from raymega.job.progress import Progress


@dataclass(frozen=True)
class Verdict:
    progress: Progress  # after the step
    apply: bool
    note: str = ""  # worth an event
    leave_out: tuple[int, int] | None = None  # roll back, then skip these steps


class Guard:
    def __init__(self, config: Config, rollbacks: tuple[tuple[int, int], ...]) -> None:
        self.config = config.train.guard
        self.scaling = config.optim.loss_scale
        self.rollbacks = rollbacks
        self.skip_steps = frozenset(config.train.skip_steps)

    def judge(self, before: Progress, num_samples: int, loss: float, grad_norm: float) -> Verdict:
        now = replace(before, step=before.step + 1, samples=before.samples + num_samples)
        if now.step in self.skip_steps or any(first <= now.step <= last for first, last in self.rollbacks):
            return Verdict(now, apply=False)
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if scale := before.loss_scale:
            now = replace(now, loss_scale=scale.after(not finite, self.scaling))
            if not finite and scale.value > self.scaling.minimum:
                return Verdict(now, apply=False)  # the scale is still coming down
        if not finite:
            return self._not_finite(replace(now, bad_steps=now.bad_steps + 1))
        now = replace(now, bad_steps=0)
        return self._spike(now, loss) if self._is_spike(now, loss) else self._accept(now, loss)

    def _accept(self, now: Progress, loss: float, note: str = "") -> Verdict:
        recent = (*now.recent_losses, loss)[-self.config.spike_window :] if self.config.spike != "ignore" else ()
        if now.loss_scale and now.updates == 0 and now.step > 1:
            note = f"The fp16 loss scale settled at {now.loss_scale.value:,.10g}, after {now.step - 1} skipped steps."
        return Verdict(replace(now, updates=now.updates + 1, recent_losses=recent), apply=True, note=note)

    def _not_finite(self, now: Progress) -> Verdict:
        if now.bad_steps < self.config.max_skips:
            return Verdict(now, apply=False, note=f"Step {now.step} was skipped: its loss or gradient is not finite.")
        problem = f"{now.bad_steps} steps in a row, up to step {now.step}, were not finite"
        if now.loss_scale:
            problem += f", even at the lowest fp16 loss scale ({self.scaling.minimum:g})"
        if len(self.rollbacks) < self.config.max_rollbacks and now.updates:
            return self._roll_back(now, now.step - now.bad_steps + 1, problem)
        raise Diverged(
            f"{problem}, after {len(self.rollbacks)} rollbacks. Lower optim.lr or lengthen optim.warmup_steps"
            f"{', or set train.precision=bf16' if now.loss_scale else ''}; "
            "then resume with run.accept_changes=true, or go further back with run.branch_from and a new run.dir"
        )

    def _is_spike(self, now: Progress, loss: float) -> bool:
        recent = now.recent_losses
        if self.config.spike == "ignore" or len(recent) < self.config.spike_window:
            return False
        mean = statistics.fmean(recent)
        deviation = math.sqrt(statistics.fmean((x - mean) ** 2 for x in recent))
        return loss > mean + self.config.spike_sigmas * deviation

    def _spike(self, now: Progress, loss: float) -> Verdict:
        problem = f"The loss spiked to {loss:.4g} at step {now.step}"
        if self.config.spike == "skip" and now.spikes < self.config.max_spikes:
            return Verdict(replace(now, spikes=now.spikes + 1), apply=False, note=f"{problem}; the step was skipped.")
        if self.config.spike == "rollback" and len(self.rollbacks) < self.config.max_rollbacks:
            return self._roll_back(now, now.step, problem)
        limit = "max_spikes" if self.config.spike == "skip" else "max_rollbacks"
        return self._accept(now, loss, f"{problem}; train.guard.{limit} is used up, so it was trained on.")

    def _roll_back(self, now: Progress, first_bad: int, problem: str) -> Verdict:
        # A replay is exact, so going back only helps if the steps that led to the fault are then left out.
        first = max(1, first_bad - self.config.rollback_steps)
        return Verdict(now, apply=False, note=problem, leave_out=(first, now.step))
