"""Keeping Ray off the terminal."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from raymega.launch.ray.private import ray_environment

_QUIET_SETTINGS = {"RAY_DATA_DISABLE_PROGRESS_BARS": "1", "RAY_TRAIN_ENABLE_PRINT_PATCH": "0"}


@contextmanager
def quiet_ray() -> Iterator[None]:
    """Keep Ray's logs, warnings and progress bars off the terminal. Its log files are written as usual."""
    with ExitStack() as stack:
        stack.enter_context(ray_environment(_QUIET_SETTINGS))
        from ray._private import log, worker
        from ray.util.annotations import RayDeprecationWarning

        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        warnings.filterwarnings("ignore", category=RayDeprecationWarning)
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Ray Data and Ray Train set their own levels, at times of their choosing, but share this handler class.
        stack.enter_context(patch.object(log.PlainRayHandler, "emit", lambda handler, record: None))
        # Notices of dead workers and nodes are printed even with log_to_driver off.
        stack.enter_context(patch.object(worker, "print_to_stdstream", lambda *args, **kwargs: None))
        if data := sys.modules.get("ray.data"):  # too late for the variable
            stack.enter_context(patch.object(data.DataContext.get_current(), "enable_progress_bars", False))
        yield
