"""The optimizers that a config can name, and the state that each keeps. No torch, so that the planner can read it."""

from collections.abc import Callable
from dataclasses import dataclass

from raymega.parallel.spec import ParamSpec


@dataclass(frozen=True)
class OptimizerSpec:
    class_path: str  # of its subclass of `Optimizer`
    state: Callable[[ParamSpec], tuple[str, ...]]  # the tensors that it keeps for a parameter, each shaped like it
    temporaries: int = 0  # more such tensors, which exist for all parameters at once during an update

    def state_names(self, param: ParamSpec) -> tuple[str, ...]:
        """Return the names under which a checkpoint holds this parameter's state."""
        return self.state(param) if param.trainable else ()


def _adam_moments(param: ParamSpec) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq")


OPTIMIZERS = {
    "adamw": OptimizerSpec("raymega.optim.adamw:AdamW", _adam_moments),
    # These hold the roots of all second moments at once.
    "bertadam": OptimizerSpec("raymega.optim.layerwise:BertAdam", _adam_moments, temporaries=1),
    "lamb": OptimizerSpec("raymega.optim.layerwise:Lamb", _adam_moments, temporaries=1),
    "lans": OptimizerSpec("raymega.optim.layerwise:Lans", _adam_moments, temporaries=1),
}
