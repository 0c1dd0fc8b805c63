"""What passes between a rank and the worker that holds its copies."""

import queue
from collections.abc import Callable
from dataclasses import dataclass

from raymega.checkpoint.index import RankIndex
from raymega.snapshots.buffer import Buffer
from raymega.snapshots.copies import Endpoint, HeldCopy


@dataclass(frozen=True)
class SnapshotPlan:
    """The driver's instructions for one rank."""

    share: float  # of the time, that new snapshots may cost; with 0 none is taken
    node: str
    partner: Endpoint | None  # which keeps the second copy
    partner_node: str | None
    origin: tuple[str, int] | None  # the snapshot that the ranks start from
    origin_copies: tuple[HeldCopy, ...] = ()  # only rank 0 is sent these, and it passes them on


@dataclass(frozen=True)
class CopyBegun:
    """The rank is about to overwrite a buffer. Every rank's copy of the snapshot before is complete."""

    number: int


@dataclass(frozen=True)
class CopyFilled:
    number: int
    index: RankIndex


@dataclass(frozen=True)
class DropCopies:
    """These ranks take no more snapshots, and want the memory back."""


@dataclass(frozen=True)
class CopyDone:
    """The worker has checksummed the copy and, if it could, has sent it to its partner."""

    seconds: float
    cpu_seconds: float


RankToHolder = CopyBegun | CopyFilled | DropCopies


@dataclass(frozen=True)
class HolderLink:
    """A rank's connection to its worker's holder."""

    plan: SnapshotPlan
    secret: bytes
    address: str
    buffers: list[Buffer]  # empty, one for each generation
    held_bytes: int  # of the origin, which a later snapshot replaces
    send: Callable[[RankToHolder], None]
    done: "queue.SimpleQueue[CopyDone]"
