"""What the driver and the hosts say to each other. The ranks' own messages travel the same way."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raymega.data.batch import BatchSplitter
from raymega.errors import RaymegaError, UserError
from raymega.job.messages import Start

if TYPE_CHECKING:
    from raymega.engine.failures import Cause  # which imports torch

# From the driver.


@dataclass(frozen=True)
class Launch:
    start: Start
    rank: int
    num_ranks: int
    threads: int
    rendezvous: tuple[str, int] | None  # None for rank 0, which opens it


@dataclass(frozen=True)
class Pause:
    """Save and end, at the next step on which the ranks can agree."""


@dataclass(frozen=True)
class Halt:
    """End the rank now."""


@dataclass(frozen=True)
class Inspect:
    """Send the rank's stack, its phase and its counts of collectives."""


# From a host.


@dataclass(frozen=True)
class Hello:
    node: str
    address: str
    cores: int
    pid: int
    problem: str | None  # why this node cannot take part
    gpu: str | None = None  # its number on the node

    @property
    def device(self) -> str:
        return f"worker {self.pid}" if self.gpu is None else f"GPU {self.gpu}"


@dataclass(frozen=True)
class Refused:
    """In place of `Hello`: the job has a fault that no other node can make up for."""

    error: UserError


@dataclass(frozen=True)
class Launched:
    pid: int


@dataclass(frozen=True)
class Halting:
    """The order arrived. A process that holds a GPU can take seconds to go."""


@dataclass(frozen=True)
class Exited:
    """The last word on a rank."""

    code: int  # negative for a signal
    halted: bool  # by order
    output: str  # the end of what it printed
    out_of_memory: bool = False  # the kernel has just killed a process there for memory


@dataclass(frozen=True)
class Stack:
    text: str  # empty if the process is frozen


@dataclass(frozen=True)
class Notice:
    """The cloud is about to take this node back."""

    reason: str


@dataclass(frozen=True)
class Crashed:
    """A thread of the host raised, and the host is ending."""

    traceback: str


@dataclass(frozen=True)
class Lost:
    """Said for a host by Ray Train, which found it dead."""

    reason: str


# From a rank.


@dataclass(frozen=True)
class Listening:
    rendezvous: tuple[str, int]


@dataclass(frozen=True)
class Failed:
    summary: str
    traceback: str
    cause: "Cause"
    error: RaymegaError | None = None  # if it needs no traceback


@dataclass(frozen=True)
class Activity:
    phase: str
    collectives: dict[str, int]  # issued so far, in each group


@dataclass(frozen=True)
class RequestBatches:
    """To the rank's own host: stream my batches, from the one after `step`."""

    splitter: BatchSplitter
    step: int
    samples: int
