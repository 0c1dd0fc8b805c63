"""Waiting for an object store that is down, or for room on a disk."""

import errno
import logging
import math
import os
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from raymega.display import printable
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


class Outage(OSError):
    """A transient failure of an object store."""


def with_retries(action: Callable[[], T], what: object, at_most: float = math.inf) -> T:
    """Call `action` until the store is up, or raise `StorageDown`. A refusal is not tried again.

    Only the outermost call repeats, so a sequence of requests is repeated whole, and `at_most=0` tries it once.
    """
    if _nested.get():
        return action()
    token = _nested.set(True)
    try:
        return _repeat(action, _is_outage, f"{what} has not answered", min(at_most, _limit()))
    finally:
        _nested.reset(token)


def retry_while_full(action: Callable[[], T], what: object) -> T:
    """Call `action` until the disk is no longer full, or raise `StorageDown`."""
    return _repeat(action, _is_full, f"{what} has had no room", _limit())


def _is_outage(error: OSError) -> bool:
    return isinstance(error, Outage) or _OUTAGE.search(str(error)) is not None


def _is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _repeat(action: Callable[[], T], is_transient: Callable[[OSError], bool], problem: str, seconds: float) -> T:
    began = time.monotonic()
    failures = 0
    while True:
        try:
            return action()
        except OSError as error:
            if not is_transient(error):
                raise
            waited = time.monotonic() - began
            if waited >= seconds:
                message = f"{problem} for {waited:.0f} s ({error})"
                if seconds:
                    remedy = "make room" if _is_full(error) else "check the address"
                    message += f"; {remedy}, or raise {_VARIABLE}"
                raise StorageDown(message) from None
            if not failures:
                logging.getLogger("raymega").warning(printable(f"{problem}; trying for {seconds:g} s. {error}"))
        time.sleep(min(5.0, 0.1 * 2 ** min(failures, 6)))
        failures += 1


def _limit() -> float:
    text = os.environ.get(_VARIABLE) or "300"
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise ConfigError(f"{_VARIABLE}={text} is not a number of seconds")
    return float(text)
