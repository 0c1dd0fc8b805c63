"""Fixed-length windows over a run of documents, read as one stream of tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Windows:
    """Windows of `length + 1` tokens, each overlapping the next by one, so that every token is a label once.

    With `shifting`, each epoch starts its grid at an offset of its own, so a token meets a new context. That costs
    up to one window, because the count has to hold for every offset.
    """

    tokens: range  # offsets in the shard
    length: int
    shifting: bool

    @property
    def size(self) -> int:
        num_labels = len(self.tokens) - 1
        if num_labels < self.length:
            return int(num_labels > 0 and not self.shifting)  # evaluation makes do with one short window
        reserve = self.length - 1 if self.shifting else 0
        return max(1, (num_labels - reserve) // self.length)

    def span(self, slot: int, epoch_key: int) -> tuple[int, int]:
        """Return the first token of a window, and one past its last."""
        start = self.tokens.start + slot * self.length
        if self.shifting:
            start += epoch_key % (len(self.tokens) - self.size * self.length)
        return start, min(start + self.length + 1, self.tokens.stop)
