"""Data files that are not Megatron shards: telling their format, and reaching them from any node."""

import os
from dataclasses import dataclass
from pathlib import Path

from raymega.config.schema import DataConfig, DataFormat
from raymega.data.cache import Snapshot
from raymega.errors import ConfigError, DataError, DataUnreachable
from raymega.storage import object_place, place

_SUFFIXES: dict[str, DataFormat] = {".txt": "text", ".csv": "csv", ".tsv": "csv", ".hdf5": "hdf5", ".h5": "hdf5"}
_FORMATS_OF_KEY = {"header_lines": ("text", "csv"), "column": ("csv",), "separator": ("csv",), "quoting": ("csv",)}


def formats(data: DataConfig) -> dict[str, DataFormat]:
    """Return the format of each path, having refused the keys that apply to none of them."""
    paths = (*data.paths, *(data.eval_paths or ()))
    found = {path: _guess(path) if data.format == "auto" else data.format for path in paths}
    for key, uses in _FORMATS_OF_KEY.items():
        if getattr(data, key) is not None and set(uses).isdisjoint(found.values()):
            raise ConfigError(f"data.{key} has no effect here; remove it, or set data.format={' or '.join(uses)}")
    return found


def _guess(path: str) -> DataFormat:
    if object_place(path) is None:
        if os.path.exists(os.path.expanduser(f"{path}.idx")):
            return "indexed"
        if os.path.isdir(folder := Path(path).expanduser()):
            has_hdf5 = any(_SUFFIXES.get(entry.suffix.lower()) == "hdf5" for entry in folder.glob("*"))
            return "hdf5" if has_hdf5 else "indexed"
    return _SUFFIXES.get(Path(place(path).name).suffix.lower(), "indexed")


@dataclass(frozen=True)
class DataFile:
    """A file on a disk or in object storage, as it was when the run opened it."""

    name: str
    size: int
    snapshot: Snapshot | None

    @classmethod
    def find(cls, path: str) -> "DataFile":
        if remote := object_place(path):
            snapshot = Snapshot.take(remote.parent, [remote.name])
            if snapshot.files:
                return cls(str(remote), snapshot.files[remote.name].size, snapshot)
        elif os.path.isfile(path := os.path.expanduser(path)):
            return cls(path, os.path.getsize(path), None)
        raise DataError(f"there is no file {path}; correct data.paths or data.eval_paths")

    def local(self) -> Path:
        """Return where this node can read it."""
        if self.snapshot:
            return self.snapshot.fetch() / next(iter(self.snapshot.files))
        if not os.path.isfile(self.name):
            raise DataUnreachable(
                f"there is no file {self.name} on this node; put the data where every node can read it"
            )
        if os.path.getsize(self.name) != self.size:
            raise self.changed()
        return Path(self.name)

    def changed(self) -> DataError:
        return DataError(f"{self.name} changed after the run opened it; start the run again")
