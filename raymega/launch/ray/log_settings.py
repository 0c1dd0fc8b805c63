"""Keeping Ray off the terminal through its own settings and the levels of its loggers. Nothing here patches Ray."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from raymega.launch.ray.isolation import ray_environment

# For `ray.init`, when raymega is the one to call it.
QUIET_INIT_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}

_SETTINGS = {"RAY_DATA_DISABLE_PROGRESS_BARS": "1", "RAY_TRAIN_ENABLE_PRINT_PATCH": "0"}


@contextmanager
def no_progress_bars_or_warnings() -> Iterator[None]:
    """Turn off Ray Data's progress bars and ignore Ray's Python warnings, for the length of the block."""
    with ExitStack() as stack:
        stack.enter_context(ray_environment(_SETTINGS))
        from ray.util.annotations import RayDeprecationWarning

        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        warnings.filterwarnings("ignore", category=RayDeprecationWarning)
        if ray_data := sys.modules.get("ray.data"):  # it read the variable when it was imported
            context = ray_data.DataContext.get_current()
            stack.callback(setattr, context, "enable_progress_bars", context.enable_progress_bars)
            context.enable_progress_bars = False
        yield


@contextmanager
def quiet_logger(name: str) -> Iterator[None]:
    """Raise a logger's level for the length of the block."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    """Quiet Ray Data's logger, which does not inherit Ray's level: it takes one from a variable when it is imported.

    Enter this after Ray's processes have started. They would inherit the variable, and write no Ray Data logs.
    """
    with ray_environment({"RAY_DATA_LOG_LEVEL": "CRITICAL"}), quiet_logger("ray.data"):
        yield
