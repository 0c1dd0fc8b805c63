"""Waiting for an object store that is down."""

import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from raymega.errors import ConfigError, StorageDown

T = TypeVar("T")

_VARIABLE = "RAYMEGA_STORAGE_WAIT_SECONDS"
NO_DOWNLOAD = "the download did not start"
# pyarrow raises a bare OSError for all of these: first as Amazon's client words them, then as Google's does.
_OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT)"
    r"|HTTP status (5\d\d|429)|Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED)"
    f"|{NO_DOWNLOAD}"
)
_nested = ContextVar("nested", default=False)


def patiently(action: Callable[[], T], what: object, at_most: float = math.inf) -> T:
    """Call `action` until the store is up, or raise `StorageDown`. A refusal is not tried again.

    Only the outermost call repeats, so a sequence of requests is repeated whole, and `at_most=0` tries it once.
    """
    if _nested.get():
        return action()
    token = _nested.set(True)
    try:
        return _repeat(action, what, min(at_most, _limit()))
    finally:
        _nested.reset(token)


def _repeat(action: Callable[[], T], what: object, seconds: float) -> T:
    began, failures = time.monotonic(), 0
    while True:
        try:
            return action()
        except OSError as error:
            if not _OUTAGE.search(str(error)):
                raise
            if (waited := time.monotonic() - began) >= seconds:
                advice = f"; check the address, or raise {_VARIABLE}" if seconds else ""
                raise StorageDown(f"{what} has not answered for {waited:.0f} s ({error}){advice}") from None
            if not failures:
                logging.getLogger("raymega").warning(f"{what} does not answer; trying for {seconds:g} s. {error}")
        time.sleep(min(5.0, 0.1 * 2 ** min(failures, 6)))
        failures += 1


def _limit() -> float:
    text = os.environ.get(_VARIABLE) or "300"
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise ConfigError(f"{_VARIABLE}={text} is not a number of seconds")
    return float(text)
