"""Running a sweep's trials with Ray Tune. Each trial's function is the driver of a whole distributed run.

Tune places the trials and bounds how many run. Its own schedulers kill a trial, which leaks its workers, and forget
their rungs on a restore, which is a pickle; so a trial stops itself, and the ledger is the only state.
"""

import signal
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from raymega.config.schema import Config
from raymega.errors import Diverged, Interrupted, RaymegaError, UserError
from raymega.job.job import plan_job
from raymega.launch.driver.open_run import Parent
from raymega.launch.ray.isolation import ray_environment
from raymega.launch.ray.serialization import pickle_for_workers
from raymega.launch.signals import StopRequest
from raymega.launch.train import train_on_ray
from raymega.sweeps.early_stopping import EarlyStopper
from raymega.sweeps.rungs import AshaRungs
from raymega.sweeps.trials import Trial, TrialStore
from raymega.tasks.task import Task

_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class Sweep:
    config: Config
    task: Task | None
    ledger: TrialStore
    ladder: AshaRungs
    parent: Parent | None

    def trial_config(self, trial: Trial) -> Config:
        return self.ladder.trial_config(self.config, trial.values, str(self.ledger.run_dir(trial)))


def run_trials(
    sweep: Sweep,
    next_trial: Callable[[], Trial | None],
    on_end: Callable[[int, str | None], None],
    concurrency: int,
    stop: StopRequest,
) -> None:
    """Run trials until `next_trial` has none. `on_end` gets each one's number, and what crashed it, if anything."""
    pickle_for_workers(sweep.task)  # Tune is about to, with a worse message
    # A trial's driver takes no CPU, or a few of them would leave none for any worker. It stays on this node, which
    # keeps it off spot machines and lets it see the flag.
    here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    anchor = (
        "node:__internal_head__"
        if "node:__internal_head__" in here["Resources"]
        else f"node:{here['NodeManagerAddress']}"
    )
    with tempfile.TemporaryDirectory(prefix="raymega-") as scratch, ray_environment(_SETTINGS):
        flag = Path(scratch, "stop")

        def trainable(config: dict[str, Any]) -> dict[str, Any]:
            trial = _run_trial(sweep, sweep.ledger.trial(config["number"]), flag)
            return {"status": trial.status, "score": trial.score, "samples": trial.samples}

        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([{"CPU": 0, anchor: 0.001}])),
            tune_config=tune.TuneConfig(
                search_alg=_Queue(lambda: None if stop.requested else next_trial()),
                num_samples=-1,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="sweep", storage_path=scratch, verbose=0, callbacks=[_Watch(on_end, stop, flag)]
            ),
        ).fit()


def _run_trial(sweep: Sweep, trial: Trial, flag: Path) -> Trial:
    stop, over = StopRequest(), threading.Event()

    def watch_flag() -> None:
        while not over.wait(0.25):
            if flag.exists():
                stop.ask(signal.SIGTERM)

    threading.Thread(target=watch_flag, daemon=True).start()
    try:
        job = plan_job(sweep.trial_config(trial), sweep.task)
        trial.planned_steps, rungs = job.steps, sweep.ladder.rung_steps(job.config.train.global_batch)
        referee = EarlyStopper(
            trial, sweep.ledger, rungs, sweep.config.sweep.reduction, lambda: stop.ask(signal.SIGTERM)
        )
        summary = train_on_ray(job, stop, [referee], quiet=True, parent=sweep.parent)
        if trial.status == "pending":
            trial.status, trial.steps, trial.score = "finished", summary.step, summary.metrics.get(sweep.ledger.metric)
    except Interrupted:
        pass  # by its referee, who has set the status; or with the sweep, and then it is still pending
    except RaymegaError as error:
        if trial.status == "pending":
            trial.note = str(error)
            if isinstance(error, Diverged):
                trial.status = "diverged"
            else:
                trial.status = "invalid" if isinstance(error, UserError) else "failed"
    finally:
        over.set()
    sweep.ledger.save(trial)
    return trial


class _Unsaved:
    """Tune pickles its searcher and callbacks into a snapshot, which is never read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class _Queue(_Unsaved, Searcher):
    def __init__(self, next_trial: Callable[[], Trial | None]) -> None:
        super().__init__()
        self._next_trial = next_trial

    def suggest(self, trial_id: str) -> Any:
        trial = self._next_trial()
        return Searcher.FINISHED if trial is None else {"number": trial.number}

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _Watch(_Unsaved, tune.Callback):
    def __init__(self, on_end: Callable[[int, str | None], None], stop: StopRequest, flag: Path) -> None:
        self._on_end, self._stop, self._flag = on_end, stop, flag

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._stop.requested:
            self._flag.touch()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._on_end(trial.config["number"], None)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._on_end(trial.config["number"], str(trial.get_error()))
