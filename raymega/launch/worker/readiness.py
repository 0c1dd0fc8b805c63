"""Whether this node can reach what a job needs. Imports no Ray."""

import pickle
import time

from raymega.errors import DataUnreachable, StorageDown
from raymega.job.job import Job
from raymega.run.folder import INFO
from raymega.storage.paths import storage_path

_PAUSES_SECONDS = (0.5, 2.0)  # stores refuse valid credentials now and then, and mounts come late


class NodeUnready(OSError):
    """This node lacks something that others may have."""


def open_job(pickled_job: bytes) -> Job:
    """Return the job once its data and its folder have been reached, or raise `NodeUnready` after a few tries."""
    for seconds in _PAUSES_SECONDS:
        try:
            return _open_once(pickled_job)
        except NodeUnready:
            time.sleep(seconds)
    return _open_once(pickled_job)


def require_run_folder(job: Job) -> None:
    """Raise `NodeUnready` if the folder is not seen. A missing mount would make a sound checkpoint look damaged."""
    folder = job.config.run.dir
    try:
        seen = (storage_path(folder) / INFO).stat()
    except StorageDown:
        raise  # not this node's fault
    except OSError as error:
        raise NodeUnready(f"it cannot read run.dir={folder} ({error}). Give every node access to it") from None
    if not seen:
        raise NodeUnready(
            f"it does not see run.dir={folder}. Set run.dir to a folder that all nodes share, or to s3:// or gs://"
        )


def _open_once(pickled_job: bytes) -> Job:
    try:
        job: Job = pickle.loads(pickled_job)
        job.data.train.samples([0])
    except StorageDown:
        raise
    except (DataUnreachable, OSError) as error:
        raise NodeUnready(
            f"it cannot read the data ({error}). Put the shards on a disk that all nodes share, or in s3:// or gs://"
        ) from None
    require_run_folder(job)
    return job
