"""The messages between the driver, the workers and the ranks on Ray, with a union for each direction.

    driver  --DriverToWorker-->  worker  --WorkerToRank-->  rank
    driver  <--WorkerToDriver--  worker  <--RankToWorker--  rank
                 (mailbox)                    (pipe)

Each process dispatches them in one `match`: `driver.dispatch.dispatch`, `worker.main.Worker._dispatch` and
`rank.main.WorkerLink._dispatch`. What the training loop sends under any launcher is in `raymega.job.messages`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raymega.data.batch import BatchSplitter
from raymega.errors import RaymegaError, UserError
from raymega.job.messages import Ended, Message, Pause, ShardWritten, SnapshotMessage, Start
from raymega.job.progress import Progress
from raymega.ownership.claim import Claim
from raymega.snapshots.copies import CopyId, Endpoint, HeldCopy
from raymega.snapshots.link import CopyDone, RankToHolder, SnapshotPlan

if TYPE_CHECKING:
    from raymega.engine.failures import Cause  # which imports torch

# From the driver to a worker.


@dataclass(frozen=True)
class StartRank:
    start: Start
    rank: int
    num_ranks: int
    num_threads: int
    rendezvous: tuple[str, int] | None  # None for rank 0, which opens it
    num_on_node: int
    node_gpus: tuple[str, ...]  # of all this node's ranks, which each may see, so that NCCL can use their links
    snapshots: SnapshotPlan


@dataclass(frozen=True)
class PauseRank:
    """End at the next step on which the ranks can agree."""

    how: Pause


@dataclass(frozen=True)
class KillRank:
    """End the rank now."""


@dataclass(frozen=True)
class InspectRank:
    """Ask for a `RankStack` from the worker, and a `RankActivity` from the rank."""


@dataclass(frozen=True)
class ListCopies:
    """Ask for `CopiesHeld`."""


@dataclass(frozen=True)
class SaveCopies:
    """Write these copies as the ranks' files of a checkpoint, and answer with `CopiesSaved`."""

    copies: tuple[HeldCopy, ...]
    num_ranks: int
    progress: Progress
    token: str
    claim: Claim


DriverToWorker = StartRank | PauseRank | KillRank | InspectRank | ListCopies | SaveCopies

# From a worker to its rank.


@dataclass(frozen=True)
class RankSetup:
    """The first message that a rank gets."""

    pickled_job: bytes
    request: StartRank
    address: str  # of the node
    gpu_index: int | None  # among `request.node_gpus`
    secret: bytes  # of the holders
    held_bytes: int


WorkerToRank = RankSetup | PauseRank | InspectRank | CopyDone

# From a rank to its worker.


@dataclass(frozen=True)
class RendezvousOpened:
    """Rank 0 listens here for the other ranks."""

    rendezvous: tuple[str, int]


@dataclass(frozen=True)
class RankFailed:
    summary: str
    traceback: str
    cause: "Cause"
    error: RaymegaError | None = None  # if it needs no traceback


@dataclass(frozen=True)
class RankActivity:
    phase: str
    collectives: dict[str, int]  # issued so far, in each group


RankToDriver = Message | SnapshotMessage | Ended | RendezvousOpened | RankFailed | RankActivity


@dataclass(frozen=True)
class ForwardToDriver:
    message: RankToDriver
    can_wait: bool  # it may be held briefly, to share a delivery with later messages


@dataclass(frozen=True)
class RequestBatches:
    """Ask the worker to have this many of Ray Data's readers build this rank's batches, for steps after `step`."""

    splitter: BatchSplitter
    step: int
    samples: int
    last_step: int
    readers: int
    build_seconds: float  # that a step's batch takes the rank's own builder


@dataclass(frozen=True)
class TakingStep:
    """Where the rank is, so that the readers keep ahead of it, but not far."""

    step: int


RankToWorker = ForwardToDriver | RequestBatches | TakingStep | RankToHolder

# From a worker to the driver.


@dataclass(frozen=True)
class WorkerReady:
    """The worker has started, and has checked its node."""

    node: str
    address: str
    cores: int
    pid: int
    problem: str | None  # why this node cannot take part
    gpu: str | None = None  # its number on the node
    holder: Endpoint | None = None

    @property
    def device(self) -> str:
        return f"worker {self.pid}" if self.gpu is None else f"GPU {self.gpu}"


@dataclass(frozen=True)
class JobRejected:
    """Sent in place of `WorkerReady` when the job has a mistake that no other node can make up for."""

    error: UserError


@dataclass(frozen=True)
class PreemptionNotice:
    """The cloud is about to take this node back."""

    reason: str


@dataclass(frozen=True)
class WorkerCrashed:
    """A thread of the worker raised, and the worker is exiting."""

    traceback: str


@dataclass(frozen=True)
class WorkerDied:
    """Sent in a worker's name by Ray Train's controller, which found it dead."""

    reason: str


@dataclass(frozen=True)
class RankStarted:
    pid: int


@dataclass(frozen=True)
class KillAcknowledged:
    """`KillRank` arrived. A process that holds a GPU can take seconds to exit."""


@dataclass(frozen=True)
class RankExited:
    """The last message about a rank."""

    code: int  # negative for a signal
    killed_on_request: bool
    output: str  # the end of what it printed
    out_of_memory: bool = False  # the kernel has just killed a process on that node for memory


@dataclass(frozen=True)
class RankStack:
    text: str  # empty if the process is frozen


@dataclass(frozen=True)
class CopiesHeld:
    table_checksums: dict[CopyId, int]


@dataclass(frozen=True)
class CopiesSaved:
    token: str
    shards: list[ShardWritten]


@dataclass(frozen=True)
class PartnerUnreachable:
    """This worker's copies keep failing to get a second holder."""

    reason: str


WorkerToDriver = (
    WorkerReady
    | JobRejected
    | PreemptionNotice
    | WorkerCrashed
    | WorkerDied
    | RankStarted
    | KillAcknowledged
    | RankExited
    | RankStack
    | CopiesHeld
    | CopiesSaved
    | PartnerUnreachable
    | RankToDriver
)


@dataclass(frozen=True)
class Envelope:
    """A message for the driver, with its origin."""

    worker: str
    message: WorkerToDriver
    token: str = ""  # `Start.token` of the rank that it is about; empty if it is about the worker itself
