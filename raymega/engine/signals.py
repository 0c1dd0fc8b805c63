"""What single ranks know and all must act on together. It is summed in the step's last reduction."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Signals:
    """A flag is set for all if any rank set it."""

    pause: bool  # the launcher wants the ranks to save and end
    hand_over: bool  # it wants them to end, and a snapshot will do
    save_due: bool  # by the clock
    out_of_time: bool  # by run.stop_after_minutes
    snapshot_blocked: bool
    snapshots_failed: bool
    timings: list[float]  # of the step before; each rank fills in its own

    def to_values(self) -> list[float]:
        *flags, timings = vars(self).values()
        return [*flags, *timings]

    @classmethod
    def from_sums(cls, sums: list[float]) -> "Signals":
        names = [field.name for field in fields(cls)][:-1]
        flags = {name: total > 0 for name, total in zip(names, sums, strict=False)}
        return cls(**flags, timings=sums[len(names) :])
