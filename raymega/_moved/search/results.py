"""The released home of what `raymega.sweep` returns."""

from raymega.sweeps.results import SweepResult as SweepResult
