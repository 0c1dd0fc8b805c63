"""Shuffling the documents of a finished shard, in constant memory."""

import os

import numpy as np

from raymega.data.indexed import Shard
from raymega.data.shard_writer import ShardWriter
from raymega.data.shuffle import permute
from raymega.keys import derive
from raymega.prepare.report import Progress

_DOCUMENTS_AT_ONCE = 256


def shuffle_shard(prefix: str, vocab_size: int, seed: int, progress: Progress) -> None:
    """Rewrite the shard at `prefix`, which nobody else has open yet. This needs disk space for a second copy."""
    source, key, shuffled = Shard(prefix), derive("prepare", "shuffle", seed), f"{prefix}-shuffled"
    total, bounds = source.num_documents, source.document_index
    with ShardWriter(shuffled, vocab_size) as writer:
        for first in range(0, total, _DOCUMENTS_AT_ONCE):
            progress("Shuffling", first, total)
            chosen = [permute(place, total, key) for place in range(first, min(first + _DOCUMENTS_AT_ONCE, total))]
            spans = [(int(bounds[document]), int(bounds[document + 1])) for document in chosen]
            writer.add(
                np.concatenate([source.tokens[source.start(start) : source.start(end)] for start, end in spans]),
                np.concatenate([source.sizes[start:end] for start, end in spans]),
                np.array([end - start for start, end in spans]),
            )
    for suffix in (".bin", ".idx"):
        os.replace(shuffled + suffix, prefix + suffix)
