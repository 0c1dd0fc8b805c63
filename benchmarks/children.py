"""Child processes that write to a log, and that can be ended with all that they started."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


class Child:
    """Runs this Python on `arguments`, in a process group of its own."""

    def __init__(self, arguments, environment, log):
        self.log = log
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=REPOSITORY,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._killed = False

    @property
    def status(self):
        """The exit status, or None while it runs."""
        return self._process.poll()

    def last_words(self):
        """Return the line of the log that most likely says why it failed."""
        lines = self.log.read_text(errors="replace").strip().splitlines() or ["no output"]
        errors = [line for line in lines if "Error" in line and not line.startswith(" ")]
        return (errors or lines)[-1].strip()[:300]

    def kill(self):
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a hung driver cannot die
                self._process.wait(10)


def exit_on_sigterm():
    """Children are in no group that a signal reaches, so their parent has to unwind and end them."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
