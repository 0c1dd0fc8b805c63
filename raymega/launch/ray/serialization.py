"""Pickling a job for the workers, with any classes from the user's script."""

import copyreg
import importlib
import pickle
import sys

from ray import cloudpickle

from raymega.errors import ConfigError


def pickle_for_workers(value: object) -> bytes:
    """Pickle with cloudpickle, and raise `ConfigError` for what it cannot take."""
    # cloudpickle sends `torch.classes` along with any function that uses torch and an attribute named `classes`.
    for name in ("torch.classes", "torch.ops"):
        if name in sys.modules:
            copyreg.pickle(type(sys.modules[name]), lambda module: (importlib.import_module, (module.__name__,)))
    try:
        return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"the task or its data cannot be sent to the workers ({error}); "
            "keep paths in them, and open files and connections inside `samples`"
        ) from None
