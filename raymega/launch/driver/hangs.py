"""Finding the rank that the others are waiting for.

NCCL's collectives are asynchronous, so the stuck rank and its peers may all stand at the same line. But the members of
a group issue the same collectives, and so one that has issued fewer than another is holding that one up. torch's
flight recorder reasons the same way.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

# The phases in which a rank may be waiting for a peer that its counts do not show: "passes" is backward, with a
# pipeline's messages. In the others, a rank that waits has issued a collective that the stuck one has not.
_WAITING = frozenset({"connecting", "passes", "totals", "evaluation"})


@dataclass(frozen=True)
class RankState:
    collectives: Mapping[str, int] | None  # issued in each group; None if no thread could run to say
    phase: str = ""  # as the rank itself names it
    frozen: bool = False  # not even a signal handler ran
    ended: bool = False


def find_stuck(ranks: Mapping[int, RankState]) -> list[int]:
    """Return the likeliest rank to be the cause of a hang, or several if nothing tells them apart."""
    counts: dict[str, list[int]] = {}
    for state in ranks.values():
        for group, count in (state.collectives or {}).items():
            counts.setdefault(group, []).append(count)
    fewest = {group: min(each) for group, each in counts.items()}
    most = {group: max(each) for group, each in counts.items()}
    ranks_in_phase = Counter(state.phase for state in ranks.values())

    def evidence_against(state: RankState) -> tuple[int, ...]:
        """Return the signs that the cause is in another rank, the strongest first."""
        own = (state.collectives or {}).items()
        ahead = any(count > fewest[group] for group, count in own)
        behind = any(count < most[group] for group, count in own)
        responsive = state.collectives is not None
        waiting = state.phase in _WAITING
        # A rank that is behind may itself be waiting: for a third in another group, or for a pipeline's message.
        return state.ended, not state.frozen, responsive, ahead, waiting, not behind, ranks_in_phase[state.phase]

    scores = {rank: evidence_against(state) for rank, state in ranks.items()}
    least = min(scores.values(), default=None)
    return [rank for rank, score in scores.items() if score == least]
