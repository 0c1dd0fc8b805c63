"""Where a run's folder is. A job on a cluster starts in a folder that the other nodes do not share."""

import os

from raymega.config.schema import Config
from raymega.errors import ConfigError
from raymega.storage.paths import StoragePath, storage_path

RUNS_VARIABLE = "RAYMEGA_RUNS"


def run_folder(config: Config) -> StoragePath:
    return among_runs(config.run.dir)


def among_runs(path: str) -> StoragePath:
    """Resolve a run's path. A relative one starts at RAYMEGA_RUNS, or else in the working folder."""
    root = os.environ.get(RUNS_VARIABLE)
    if not root or "://" in path or os.path.isabs(os.path.expanduser(path)):
        return storage_path(path)
    start = storage_path(root)
    relative = os.path.normpath(path)
    if start.local:
        return storage_path(os.path.join(str(start), relative))
    if relative.partition("/")[0] == "..":
        raise ConfigError(f"{path} leads out of {RUNS_VARIABLE}={start}; give the whole address")
    return start if relative == "." else start / relative


def candidate_paths(path: str) -> list[StoragePath]:
    """A relative path to something that exists may start in the working folder, or among the runs."""
    return [storage_path(path), among_runs(path)]


def existing_path(path: str) -> StoragePath | None:
    """Return the first of the candidate paths that exists."""
    return next((found for found in candidate_paths(path) if found.stat() or found.entries()), None)


def find_path(path: str) -> StoragePath:
    """As `existing_path`, but what is nowhere is taken to be in the working folder, for a message to name."""
    return existing_path(path) or storage_path(path)


def names_config(path: str) -> bool:
    return path.partition("?")[0].lower().endswith((".yaml", ".yml"))
