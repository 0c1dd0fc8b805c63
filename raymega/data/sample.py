"""What a task's data looks like to the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from raymega.data.tokenizer import Tokenizer

Split = Literal["train", "valid", "test"]
Ints = NDArray[np.integer]


@dataclass(slots=True)
class Sample:
    """One training example, with no padding. Every sample of a dataset sets the same attributes."""

    ids: Ints  # [tokens]
    fields: dict[str, NDArray[np.generic]]  # what the head needs; joined along axis 0 across a micro-batch
    counts: dict[str, int]  # this sample's share of the denominator of each loss term
    wanted: Ints | None = None  # ascending positions whose output the head reads; None for all
    positions: Ints | None = None  # [tokens]; None for 0, 1, 2, ...
    types: Ints | None = None  # [tokens] segment ids
    documents: Ints | None = None  # [tokens]; attention stays between tokens with the same number


class Dataset(Protocol):
    """An endless, random-access stream of samples. Picklable, and cheap to pickle."""

    @property
    def size(self) -> int:
        """Samples in one pass over the data."""

    def samples(self, indices: Sequence[int]) -> list[Sample]:
        """Return the samples at these positions of the stream. Each depends on its position alone."""


@dataclass(frozen=True)
class Datasets:
    """A task's data, opened and checked."""

    train: Dataset
    valid: Dataset | None
    test: Dataset | None
    vocab_size: int
    tokenizer: "Tokenizer | None"
    fingerprint: dict[str, str]  # changes with the content, not the place, of each source and of the tokenizer
    notes: tuple[str, ...] = ()  # what the user should read before training starts
