"""Finding the rank that the others are waiting for.

NCCL's collectives are asynchronous, so the stuck rank and its peers may all stand at the same line. But the members of
a group issue the same collectives, and so one that has issued fewer than another is holding that one up. torch's
flight recorder reasons the same way.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

# Frames in which a rank merely waits for the others.
_WAITING = re.compile(
    r"torch/(distributed|autograd|cuda)/|raymega/parallel/exchange\.py"
    r"|raymega/engine/engine\.py.* in (backward|evaluate)"
)


@dataclass(frozen=True)
class RankState:
    stack: str  # of the main thread; empty if the process is frozen
    collectives: Mapping[str, int] | None  # issued in each group; None if no thread could run to say
    ended: bool = False

    @property
    def frames(self) -> str:
        return self.stack.partition("\n")[2]


def find_stuck(ranks: Mapping[int, RankState]) -> list[int]:
    """Return the likeliest rank to be the cause of a hang, or several if nothing tells them apart."""
    counts: dict[str, list[int]] = {}
    for state in ranks.values():
        for group, count in (state.collectives or {}).items():
            counts.setdefault(group, []).append(count)
    ranges = {group: (min(each), max(each)) for group, each in counts.items()}
    popularity = Counter(state.frames for state in ranks.values())

    def innocence(state: RankState) -> tuple[int, ...]:
        """Signs that the cause is elsewhere, the strongest first."""
        own = (state.collectives or {}).items()
        ahead = any(count > ranges[group][0] for group, count in own)
        behind = any(count < ranges[group][1] for group, count in own)
        waiting = bool(_WAITING.search(state.frames.partition("\n")[0]))
        responsive = state.collectives is not None or waiting
        # A rank that is behind may itself be waiting: for a third in another group, or for a pipeline's message.
        return state.ended, bool(state.stack), responsive, ahead, waiting, not behind, popularity[state.frames]

    scores = {rank: innocence(state) for rank, state in ranks.items()}
    least = min(scores.values(), default=None)
    return [rank for rank, score in scores.items() if score == least]
