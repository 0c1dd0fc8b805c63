"""The released home of a sweep's trials."""

from raymega.sweeps.trials import Trial as Trial
from raymega.sweeps.trials import TrialStore

Ledger = TrialStore
