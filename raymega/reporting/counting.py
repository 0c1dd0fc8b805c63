"""The loss that needs no model: that of guessing each target by how common it is."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from raymega.data.sample import Sample
from raymega.job.job import Job

_COUNTED_SAMPLES = 8000


def loss_by_counting(job: Job) -> float:
    """Return it on the job's validation samples, from the training targets' counts, each raised by one."""
    seen = _targets(job.data.train.samples(range(_COUNTED_SAMPLES)))
    counts = 1 + np.bincount(seen, minlength=job.arch.vocab_size)
    scored = job.evaluation_set
    held_out = _targets(scored.dataset.samples(range(scored.size)))
    return float(-np.log(counts[held_out] / counts.sum()).mean())


def _targets(samples: Iterable[Sample]) -> NDArray[np.int64]:
    labels = np.concatenate([sample.fields["labels"] for sample in samples]).astype(np.int64)
    return labels[labels >= 0]
