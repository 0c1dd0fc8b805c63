"""Everything that a checkpoint holds besides tensors."""

from dataclasses import asdict, dataclass
from typing import Any

from raymega.optim.scaling import LossScale


@dataclass(frozen=True)
class Progress:
    step: int = 0
    samples: int = 0  # consumed; with the recipe, this is the whole position in the data
    updates: int = 0  # steps that were not skipped
    loss_scale: LossScale | None = None
    bad_steps: int = 0  # non-finite, in a row
    spikes: int = 0  # skipped so far
    recent_losses: tuple[float, ...] = ()
    blend_origin: tuple[int, ...] = ()  # samples taken from each source before the weights last changed

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Progress":
        values = {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
        return cls(**values | {"loss_scale": data["loss_scale"] and LossScale(**data["loss_scale"])})  # type: ignore[arg-type]
