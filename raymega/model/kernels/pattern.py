"""What every attention kernel is told.

A kernel takes q as [rows, heads, head_size], k and v as [rows, key heads, head_size], a bias or None, and a `Pattern`.
It returns a tensor like q. Rows that belong to no sample get some finite value.
"""

from dataclasses import dataclass

from torch import Tensor

from raymega.keys import derive
from raymega.model.dropout import HashNoise
from raymega.model.inputs import Rows, Segments

_SELF_SITE = derive("self-attention")
_CROSS_SITE = derive("cross-attention")


@dataclass(frozen=True)
class Pattern:
    """Who attends to whom, and what is dropped."""

    queries: Rows
    keys: Rows
    scale: float
    causal: bool = False
    window: int | None = None  # a query sees the keys that are fewer than this many places away
    cross: bool = False  # the keys are the encoder's, and their documents do not matter
    joined: bool = False  # queries and keys are the same rows
    rate: float = 0.0  # of dropout; zero when evaluating
    first_head: int = 0  # this rank's, among all
    recompute: bool = False

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees before its own place, and after it; -1 is no limit."""
        before = -1 if self.window is None else self.window - 1
        return before, 0 if self.causal else before

    @property
    def documents(self) -> Tensor | None:
        return None if self.cross else self.keys.documents

    @property
    def segments(self) -> tuple[Segments, Segments]:
        """Those of the queries, and those of the keys."""
        keys = self.keys.samples if self.cross else self.keys.segments
        assert self.queries.segments is not None and keys is not None
        return self.queries.segments, keys

    def dropout_keys(self, num_heads: int) -> tuple[Tensor, Tensor]:
        """Return the hashed keys of the weights' rows, as [heads, queries], and of their columns in a segment."""
        queries, keys = self.queries.noise, self.keys.noise
        assert isinstance(queries, HashNoise) and isinstance(keys, HashNoise)
        heads = queries.heads[self.first_head : self.first_head + num_heads]
        return heads[:, None] * queries.at(_CROSS_SITE if self.cross else _SELF_SITE).rows, keys.columns

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return which of the keys at these places in a sample lie within reach of each query."""
        ahead = keys - queries[:, None]
        before, after = self.reach
        return ((ahead >= -before) | (before < 0)) & ((ahead <= after) | (after < 0))
