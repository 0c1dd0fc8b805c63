"""Turning Ctrl-C, SIGTERM and SIGHUP into a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

# A scheduler or a closed terminal may send these to every process of a job.
TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_DUPLICATE_SECONDS = 1.0  # launchers pass on a signal that the whole process group has already had


class StopRequest:
    signal = 0
    _asked_at = 0.0

    @property
    def requested(self) -> bool:
        return self.signal != 0

    def ask(self, number: int, _frame: object = None) -> None:
        if not self.requested:
            self.signal = number
            self._asked_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > _DUPLICATE_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save


@contextlib.contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    stop = StopRequest()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *TERMINATION_SIGNALS):
                if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # as under nohup
                previous = signal.signal(number, stop.ask)
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield stop
