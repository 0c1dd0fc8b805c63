"""Turns an exception into one message and an exit status."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from raymega.display import say
from raymega.errors import Interrupted, RaymegaError, UserError


@contextlib.contextmanager
def exit_status() -> Iterator[None]:
    """Exit with 2 for the user's mistake, 128 plus the number of a signal, and 1 for any other failure.

    An exception that was not raised on purpose is a bug, in raymega or in a task, and shows its traceback.
    """
    try:
        yield
    except Interrupted as error:
        _exit(f"raymega: {error}", 128 + error.signal)
    except KeyboardInterrupt:
        _exit("raymega: interrupted", 130)
    except RaymegaError as error:
        status = 2 if isinstance(error, UserError) else 1
        # An error with a cause arose in this rank alone.
        _exit(f"raymega: error: {error}", status, this_rank_only=error.__cause__ is not None)
    except Exception as error:
        if isinstance(error, OSError) and _is_a_wrong_path(error):
            message = f"raymega: error: {error.filename}: {error.strerror}; check the path and its permissions"
            _exit(message, 2, this_rank_only=True)
        _exit(traceback.format_exc().rstrip(), 1, this_rank_only=True)


def _is_a_wrong_path(error: OSError) -> bool:
    """Return whether the user can fix it: any lack of permission, or a missing file that the command line named."""
    if not isinstance(error.filename, str | os.PathLike):
        return False
    if isinstance(error, PermissionError):
        return True
    path = Path(os.path.realpath(error.filename))
    words = [word for argument in sys.argv[1:] for word in (argument, argument.partition("=")[2]) if word]
    named = [Path(os.path.realpath(os.path.expanduser(word))) for word in words]
    if isinstance(error, NotADirectoryError):
        return any(path.is_relative_to(each) and not each.is_dir() for each in named)
    return isinstance(error, FileNotFoundError | IsADirectoryError) and path in named


def _exit(message: str, status: int, *, this_rank_only: bool = False) -> None:
    # Under torchrun every rank finds the same mistake, and one of them reports it.
    if os.environ.get("LOCAL_RANK", "0") == "0" or this_rank_only:
        with contextlib.suppress(OSError):  # the terminal has closed
            say(message, sys.stderr)
    raise SystemExit(status)
