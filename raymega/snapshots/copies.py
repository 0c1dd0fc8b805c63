"""The names of a snapshot's parts, and where they are held."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raymega.checkpoint.index import RankIndex

GENERATIONS = 2  # one is overwritten while the other stays whole


class CopyId(NamedTuple):
    """One rank's part of one snapshot. Its bytes are those of that rank's file in a checkpoint."""

    token: str  # of the group of ranks that took it
    number: int  # among that group's snapshots
    rank: int

    @property
    def snapshot(self) -> tuple[str, int]:
        return self.token, self.number


class Endpoint(NamedTuple):
    """Where a holder listens."""

    address: str
    port: int


@dataclass(frozen=True)
class HeldCopy:
    id: CopyId
    index: RankIndex
    holders: tuple[Endpoint, ...]


def choose_partners(nodes: Sequence[str]) -> list[int | None]:
    """Given each rank's node, return the rank whose worker keeps its second copy.

    That is one on another node if there is any, and no worker keeps more copies than it must. A node's ranks are
    neighbours, so one that lies as far on as the largest node is wide cannot share a node, unless that has over half.
    """
    if len(nodes) == 1:
        return [None]
    ((largest, width),) = Counter(nodes).most_common(1)
    if width == len(nodes):
        width = 1
    if 2 * width <= len(nodes):
        return [(rank + width) % len(nodes) for rank in range(len(nodes))]
    inside = [rank for rank, node in enumerate(nodes) if node == largest]
    outside = [rank for rank, node in enumerate(nodes) if node != largest]
    partners = {rank: outside[place % len(outside)] for place, rank in enumerate(inside)}
    partners |= dict(zip(outside, inside, strict=False))
    return [partners[rank] for rank in range(len(nodes))]


def held_bytes(part_bytes: int, num_workers: int) -> int:
    """Return what a worker holds of the snapshots, if every rank's part is of one size."""
    return GENERATIONS * min(2, num_workers) * part_bytes
