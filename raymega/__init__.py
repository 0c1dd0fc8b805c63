"""Elastic, Megatron-style training on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from raymega.config.load import load_config as load_config
    from raymega.config.schema import Config as Config
    from raymega.errors import RaymegaError as RaymegaError
    from raymega.errors import UserError as UserError
    from raymega.exporter.folder import export as export
    from raymega.orchestration.evaluate import evaluate as evaluate
    from raymega.orchestration.sweep import sweep as sweep
    from raymega.orchestration.train import train as train
    from raymega.planner.plan import plan as plan
    from raymega.run.run import Summary as Summary

# Loaded on first use, so that `raymega --help` and each helper process import only what they need.
_HOMES = {
    "Config": "config.schema",
    "RaymegaError": "errors",
    "Summary": "run.run",
    "UserError": "errors",
    "evaluate": "orchestration.evaluate",
    "export": "exporter.folder",
    "load_config": "config.load",
    "plan": "planner.plan",
    "sweep": "orchestration.sweep",
    "train": "orchestration.train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raymega' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raymega.{_HOMES[name]}"), name)
