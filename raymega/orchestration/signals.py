"""Turning Ctrl-C and SIGTERM into a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_ECHO_SECONDS = 1.0  # launchers pass on a signal that the whole process group has already had


class StopRequest:
    signal = 0
    _asked_at = 0.0

    @property
    def requested(self) -> bool:
        return self.signal != 0

    def ask(self, number: int, _frame: object = None) -> None:
        if not self.requested:
            self.signal, self._asked_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > _ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save


@contextlib.contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    stop = StopRequest()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, stop.ask) or signal.SIG_DFL)
        yield stop
