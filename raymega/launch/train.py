"""`raymega.train`: the one way into a run."""

import importlib.util
import os
import shutil
from collections.abc import Sequence

from raymega.config.load import ConfigSource, Overrides, load_config
from raymega.config.locate import run_folder
from raymega.errors import UserError
from raymega.job.job import Job, plan_job
from raymega.job.kernels import check_device
from raymega.launch.driver.admission import refuse_vanishing
from raymega.launch.driver.open_run import open_run
from raymega.launch.driver.sizing import most_cpus
from raymega.launch.driver.trackers import Parent
from raymega.launch.signals import StopRequest, stop_on_signals
from raymega.launch.slurm.opened_runs import OpenedRun, note_opened
from raymega.run.run import Run, Summary
from raymega.run.validation import keep_validation
from raymega.tasks.task import Task
from raymega.tracking.reporter import Reporter


def train(
    config: ConfigSource, overrides: Overrides = (), *, task: Task | None = None, reporters: Sequence[Reporter] = ()
) -> Summary:
    """Train, or continue the run in `run.dir`.

    `config` is a `Config`, a mapping or the path of a YAML file. The ranks are those that torchrun started, if it
    did; else workers of the Ray cluster that this process belongs to; else of a private Ray on this machine.
    `task` replaces the data and the head of `task.kind`. `reporters` see each line of the record.

    Raises `UserError` for a mistake, `Interrupted` after a signal and `TrainingError` if the run cannot go on.
    """
    loaded = load_config(config, overrides)
    refuse_vanishing(str(run_folder(loaded)), "run.dir")
    job = plan_job(keep_validation(loaded), task)
    return launch(job, reporters)


def launch(job: Job, reporters: Sequence[Reporter] = (), quiet: bool = False) -> Summary:
    """Run a planned job under torchrun, if that started this process, and otherwise on Ray."""
    if job.config.cluster.device == "cpu":  # `auto` is known only once the cluster is
        check_device(job.config, gpu=False)
    if under_torchrun():
        from raymega.launch.torchrun import train_under_torchrun

        return train_under_torchrun(job, reporters, quiet)
    if importlib.util.find_spec("ray") is None:
        raise UserError("Ray is not installed; install it, or launch with `torchrun --standalone -m raymega train ...`")
    from raymega.launch.ray.session import cluster_address

    if job.config.run.nsight and not cluster_address() and shutil.which("nsys") is None:
        raise UserError("run.nsight needs `nsys` on the PATH; install Nsight Systems, or use run.profile alone")
    with stop_on_signals() as stop:
        return train_on_ray(job, stop, reporters, quiet)


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def train_on_ray(
    job: Job, stop: StopRequest, reporters: Sequence[Reporter] = (), quiet: bool = False, parent: Parent | None = None
) -> Summary:
    """Be the driver of a run on Ray."""
    with open_run(job, reporters, quiet, parent) as run:
        if job.steps:  # an evaluation has none
            note_opened(OpenedRun(job.config.run.dir, run.step, job.config.run.stop_at_step))
        if not run.is_complete():
            _supervise(run, stop)
        return run.summary()


def _supervise(run: Run, stop: StopRequest) -> None:
    from raymega.launch.ray.session import ray_session

    config = run.job.config
    with ray_session(min_cpus=most_cpus(config)) as session:
        from raymega.launch.driver.capacity import Capacity
        from raymega.launch.driver.supervisor import supervise

        capacity = Capacity(config, session.embedded)
        capacity.admit(resumed=run.step > 0)
        supervise(run, capacity, stop)
