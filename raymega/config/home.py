"""home.json: where a run's folder was when it last ran, which tells that it has been moved or copied."""

from dataclasses import asdict, dataclass

from raymega.storage.paths import LocalPath, StoragePath
from raymega.storage.versioned import read_versioned, write_versioned

FILE = "home.json"
VERSION = 1


@dataclass(frozen=True)
class Home:
    dir: str  # without an address's options
    inode: int | None  # a folder keeps it when it is renamed, or is mounted elsewhere

    @classmethod
    def of(cls, run_dir: StoragePath) -> "Home":
        if isinstance(run_dir, LocalPath):
            return cls(str(run_dir), run_dir.path.stat().st_ino)
        return cls(str(run_dir).partition("?")[0], None)

    def is_same_folder(self, other: "Home") -> bool:
        return self.dir == other.dir or (self.inode is not None and self.inode == other.inode)

    def write(self, run_dir: StoragePath) -> None:
        write_versioned(run_dir / FILE, VERSION, asdict(self))


def read_home(run_dir: StoragePath) -> Home | None:
    """Return None for a folder that is older than this file."""
    try:
        return read_versioned(run_dir / FILE, VERSION, lambda data: Home(**data), "delete it")
    except FileNotFoundError:
        return None
