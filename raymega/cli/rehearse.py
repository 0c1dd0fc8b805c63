"""`raymega verify` and `raymega drill`."""

from functools import partial
from typing import TYPE_CHECKING

from raymega.cli.arguments import ConfigFile, Overrides
from raymega.errors import TrainingError

if TYPE_CHECKING:
    from raymega.rehearsal.miniature import Comparison


def verify(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a small float64 copy of the job in its layout and in one process, and compare them."""
    from raymega.config.load import load_config
    from raymega.rehearsal import verify

    loaded = load_config(config, overrides or ())
    workers, comparison = verify.verify(loaded)
    print(f"{workers} worker(s) in the job's layout, against one process.")
    _conclude(comparison)


def drill(config: ConfigFile, overrides: Overrides = None) -> None:
    """Kill a worker, remove and add a node and damage a checkpoint under a small copy of the job."""
    from raymega.config.load import load_config
    from raymega.rehearsal import drill

    _conclude(drill.drill(load_config(config, overrides or ()), partial(print, flush=True)))


def _conclude(comparison: "Comparison") -> None:
    from raymega.rehearsal.miniature import TOLERANCE

    worst = ", ".join(f"{name} {difference:.1e}" for name, difference in comparison.differences.items())
    print(f"Worst difference in {comparison.steps} steps: {worst}.")
    if not comparison.passed:
        raise TrainingError(f"the curves differ by more than {TOLERANCE:g}, which is a bug in raymega or in the task")
    print("The curves match.")
