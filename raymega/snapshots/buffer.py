"""Memory that two processes share, and that ends with the last of them."""

import mmap
import os
import weakref
from functools import cached_property


class Buffer:
    """A file with no name, in memory. It needs no room in /dev/shm, and a kill leaves nothing behind."""

    def __init__(self, fd: int | None = None) -> None:
        self.file = open(os.memfd_create("raymega-snapshot") if fd is None else fd, "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)  # a thread may still be sending a copy that has been dropped

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def allocate(self, size: int) -> None:
        """Take the pages now, since a lack of them at a later write would be a SIGBUS."""
        os.posix_fallocate(self.file.fileno(), 0, size)

    @cached_property
    def view(self) -> memoryview:
        """All that was allocated."""
        return memoryview(mmap.mmap(self.file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
