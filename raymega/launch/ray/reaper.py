"""A small process that clears away an isolated Ray once the process that started it is done, or dead.

It leads the process group that Ray's processes join. That keeps them out of the terminal's group, so Ctrl-C reaches
only the driver, and it names exactly the processes to end. This file is also the reaper's program.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_KILL_SECONDS = 20.0


@contextmanager
def reaper(folder: Path) -> Iterator[int]:
    """Yield a new process group. Its members and `folder` go when the block ends, or when this process dies."""
    # -P keeps this file's neighbours from shadowing the standard library.
    command = [sys.executable, "-P", __file__, str(folder)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
    try:
        yield process.pid
    finally:
        # A line, since a forked child may hold the pipe open.
        process.communicate(b"\n")


def _other_members() -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and os.getpgid(pid) == os.getpid():
                process = psutil.Process(pid)
                # A zombie's other threads may still be running, with its sockets open.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    members.append(process)
    return members


def _wait_and_clear(folder: str) -> None:
    # Schedulers signal every process of a job at once, and this one has to be the last to go.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.readline()
    deadline = time.monotonic() + _KILL_SECONDS
    while members := _other_members():
        if time.monotonic() >= deadline:
            break
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_clear(sys.argv[1])
