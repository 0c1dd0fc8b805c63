"""From exceptions to one message and an exit status."""

import contextlib
import os
import sys
from collections.abc import Iterator

from raymega.errors import Interrupted, RaymegaError, UserError


@contextlib.contextmanager
def exit_status() -> Iterator[None]:
    """Exit with 2 for the user's mistake, 128 plus the number of a signal, and 1 for any other failure."""
    try:
        yield
    except Interrupted as error:
        _exit(f"raymega: {error}", 128 + error.signal)
    except KeyboardInterrupt:
        _exit("raymega: interrupted", 130)
    except RaymegaError as error:
        # An error with a cause arose in this rank alone.
        _exit(f"raymega: error: {error}", 2 if isinstance(error, UserError) else 1, error.__cause__ is not None)
    except (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        if error.filename is None:
            raise
        _exit(f"raymega: error: {error.filename}: {error.strerror}; check the path and its permissions", 2, True)


def _exit(message: str, status: int, own: bool = False) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0" or own:  # under torchrun, every rank finds the same mistake
        print(message, file=sys.stderr, flush=True)
    raise SystemExit(status)
