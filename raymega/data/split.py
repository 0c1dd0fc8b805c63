"""Megatron's split string: contiguous shares of the documents for training, validation and test."""

import math
import re

from raymega.config.schema import DataConfig
from raymega.data.indexed import Shard
from raymega.data.sample import Split
from raymega.errors import ConfigError

SPLITS: tuple[Split, ...] = ("train", "valid", "test")
Shares = tuple[float, float, float]


def parse_split(text: str) -> Shares:
    """Return the three fractions that a string such as "949,50,1" or "0.9/0.1" stands for."""

    def refuse(problem: str) -> ConfigError:
        return ConfigError(
            f"data.split={text!r} {problem}; give the shares for training, validation and test, such as 949,50,1"
        )

    try:
        parts = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        raise refuse("is not a list of numbers") from None
    if len(parts) > len(SPLITS):
        raise refuse(f"has {len(parts)} parts")
    train, valid, test = parts + [0.0] * (len(SPLITS) - len(parts))
    total = train + valid + test
    if not math.isfinite(total) or min(parts) < 0:
        raise refuse("has a share that is negative or not finite")
    if train == 0:
        raise refuse("leaves nothing for training")
    return train / total, valid / total, test / total


def shares_of(data: DataConfig) -> tuple[Shares, list[str]]:
    """Return the shares of each of `data.paths`, and a note if `data.split` gives way to `data.eval_paths`."""
    shares = parse_split(data.split)
    if not data.eval_paths:
        return shares, []
    notes = []
    if data.split != DataConfig.split:
        notes.append(f"data.split={data.split} is not used: with data.eval_paths, all of data.paths is trained on.")
    return (1.0, 0.0, 0.0), notes


def split_documents(shares: Shares, num_documents: int) -> dict[Split, range]:
    """Return each split's documents. The boundaries are rounded as in Megatron-Core 0.5 and later."""
    first = round(shares[0] * num_documents)
    second = round((shares[0] + shares[1]) * num_documents)
    return {"train": range(first), "valid": range(first, second), "test": range(second, num_documents)}


def token_range(shard: Shard, documents: range) -> range:
    """Return the offsets of the tokens of a run of documents."""
    edges = shard.document_index
    return range(shard.start(edges.item(documents.start)), shard.start(edges.item(documents.stop)))
