"""`raymega.status`: how a run stands and, if nothing moves, why."""

import contextlib
import os
import time
from datetime import UTC, datetime
from typing import Any

from raymega.checkpoint.manifest import read_manifest
from raymega.checkpoint.store import Store
from raymega.display import format_duration, format_value
from raymega.errors import CheckpointError, DamagedCheckpoint
from raymega.reporting.history import find_run
from raymega.storage.paths import StoragePath
from raymega.tracking.status_file import BEAT_SECONDS, FILE, RunStatus, read_pulse

SILENT_SECONDS = 10 * BEAT_SECONDS
_SLOW_STEPS, _SLOW_SECONDS = 4, 10.0  # a step is overdue once it has taken both
_ENDINGS = {
    "finished": "",
    "stopped": "It reached run.stop_at_step or run.stop_after_minutes. Without that, the same command continues.",
    "interrupted": "It was sent a signal. The same command continues.",
}


def status(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the state of a run, live or not, from a few small reads. docs/inspecting.md lists the keys."""
    run_dir = find_run(run)
    if (pulse := read_pulse(run_dir)) is None:
        raise CheckpointError(f"{run_dir} has no {FILE}; if the run is starting, ask again in a moment")
    checkpoint, damaged = _last_good_checkpoint(run_dir)
    now = time.time()
    state, reason = diagnose(pulse, now)
    live = state in ("training", "stalled")
    return {
        "version": 1,
        "run": str(run_dir),
        "state": state,
        "reason": reason,
        "step": pulse.step,
        "steps": pulse.steps,
        "loss": pulse.loss,
        "evaluation": pulse.evaluation,
        "tokens_per_second": pulse.tokens_per_second,
        "seconds_left": _seconds_left(pulse),
        "workers": pulse.workers if live else 0,
        "report_age_seconds": max(0.0, now - pulse.time),
        "checkpoint": checkpoint and checkpoint | {"age_seconds": max(0.0, now - checkpoint["time"])},
        "warnings": [*filter(None, [pulse.save_error]), *damaged, *_skips(pulse)],
    }


def diagnose(pulse: RunStatus, now: float) -> tuple[str, str]:
    """Return the state, and the reason that no step is being made."""
    if pulse.ended is not None:
        return pulse.ended, _ENDINGS.get(pulse.ended, pulse.error)
    if now - pulse.time > SILENT_SECONDS:
        return "silent", (
            f"The driver (process {pulse.pid} on {pulse.host}) has not reported for "
            f"{format_duration(now - pulse.time)}. It has died, or cannot write to the run folder. "
            "The same command continues from the last checkpoint."
        )
    if pulse.halt:
        return "waiting", pulse.halt
    idle = pulse.time - pulse.step_time
    if pulse.activity:
        return "training", f"{pulse.activity} No step for {format_duration(idle)}."
    if idle > max(_SLOW_SECONDS, _SLOW_STEPS * (pulse.step_seconds or 0)):
        return "stalled", (
            f"No step for {format_duration(idle)}, where one takes {format_duration(pulse.step_seconds or 0)}. "
            f"A rank may be stuck; after cluster.hang_seconds={pulse.hang_seconds:g} the ranks are restarted."
        )
    return "training", ""


def headline(pulse: RunStatus) -> str:
    """Say it all in one line that stays true, or shows its age, if it is never replaced."""
    state, reason = diagnose(pulse, pulse.time)
    parts = [state, f"step {pulse.step:,} of {pulse.steps:,}"]
    if pulse.tokens_per_second is not None:
        parts += [f"loss {format_value(pulse.loss)}", f"{pulse.tokens_per_second:,.0f} tokens/s"]
    if left := _seconds_left(pulse):
        parts.append(f"{format_duration(left)} left")
    if pulse.checkpoint_time is not None:
        parts.append(f"saved {format_duration(pulse.time - pulse.checkpoint_time)} ago")
    return f"At {datetime.fromtimestamp(pulse.time, UTC):%d %b %H:%M} UTC: {', '.join(parts)}. {reason}".strip()


def _seconds_left(pulse: RunStatus) -> float | None:
    return None if pulse.step_seconds is None else max(0, pulse.steps - pulse.step) * pulse.step_seconds


def _skips(pulse: RunStatus) -> list[str]:
    return [f"The last {pulse.skipped} steps were skipped, so nothing was learned from them."] * (pulse.skipped > 1)


def _last_good_checkpoint(run_dir: StoragePath) -> tuple[dict[str, Any] | None, list[str]]:
    """Checks the manifest and the files' sizes. `raymega inspect` reads every byte."""
    store, damaged = Store(run_dir), list[str]()
    for step in reversed(store.steps()):
        with contextlib.suppress(FileNotFoundError):  # pruned just now
            try:
                found = {"step": step, "path": str(store.folder(step)), "time": read_manifest(store.folder(step)).time}
                return found, damaged
            except DamagedCheckpoint as error:
                damaged.append(f"A checkpoint is damaged: {error}")
    return None, damaged
