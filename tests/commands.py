"""Running the command line without the cost of a new interpreter, or of Ray."""

import contextlib
import io
import json
import sys
from typing import NamedTuple

from raymega.cli.main import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def raymega_command(*arguments):
    """Run it in this process. For one that trains, call this through `on_ranks`."""
    out, err, before, status = io.StringIO(), io.StringIO(), sys.argv, 0
    sys.argv = ["raymega", *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main()
    except SystemExit as exit:
        status = exit.code
    finally:
        sys.argv = before
    return Done(status, out.getvalue(), err.getvalue())
