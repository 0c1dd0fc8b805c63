"""What the driver and the hosts say to each other. The ranks' own messages travel the same way."""

from dataclasses import dataclass

from raymega.data.batch import Share
from raymega.engine.messages import Start
from raymega.errors import RaymegaError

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
    """Send the rank's stack, and its counts of collectives."""


# From a host.


@dataclass(frozen=True)
class Hello:
    node: str
    address: str
    cores: int
    pid: int
    problem: str | None  # why this node cannot take part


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


@dataclass(frozen=True)
class Stack:
    text: str  # empty if the process is frozen


@dataclass(frozen=True)
class Notice:
    """The cloud is about to take this node back."""

    reason: str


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
    error: RaymegaError | None  # set if trying again cannot help
    secondary: bool  # a collective broke, so the cause is probably elsewhere
    during_setup: bool = False  # the process groups could not be formed


@dataclass(frozen=True)
class Collectives:
    counts: dict[str, int]  # issued so far, in each group


@dataclass(frozen=True)
class Hungry:
    """To the rank's own host: stream my batches, from the one after `step`."""

    share: Share
    step: int
    samples: int
