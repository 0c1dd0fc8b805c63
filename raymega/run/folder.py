"""The files that say what a run folder is: run.json, config.yaml and the tokenizer."""

import json
import tempfile
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from raymega.config.load import dump_config
from raymega.engine.job import Job
from raymega.errors import CheckpointError
from raymega.run.record import EVENTS, METRICS
from raymega.storage import Place

VERSION = 1
INFO, CONFIG, TOKENIZER = "run.json", "config.yaml", "tokenizer"


@dataclass(frozen=True)
class RunInfo:
    identity: str  # finds the MLflow run
    recipe: str  # a digest of the recipe that the run began with
    rollbacks: tuple[tuple[int, int], ...] = ()  # first and last step of each stretch whose updates are left out
    rewind_before: int | None = None  # set from deciding on a rollback until the ranks have made it

    def write(self, run_dir: Place) -> None:
        (run_dir / INFO).write(json.dumps({"version": VERSION, **asdict(self)}, indent=1).encode())


def read_info(run_dir: Place) -> RunInfo | None:
    """Return None for a folder that no run has used."""
    try:
        data = json.loads((run_dir / INFO).read())
        version = data.pop("version")
        if version <= VERSION:
            return RunInfo(**data | {"rollbacks": tuple(map(tuple, data["rollbacks"]))})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{run_dir / INFO} is not raymega's, or is damaged; set another run.dir") from None
    raise CheckpointError(f"{run_dir} has format version {version}, and this raymega reads {VERSION}; upgrade it")


def refuse_foreign(run_dir: Place) -> None:
    """Refuse a folder whose files a new run would overwrite."""
    if (entry := run_dir.stat()) and entry.size is not None:
        raise CheckpointError(f"run.dir={run_dir} is a file; name a folder")
    names = {entry.name for entry in run_dir.entries()}
    if INFO not in names and (taken := sorted(names & {CONFIG, METRICS, EVENTS, TOKENIZER})):
        raise CheckpointError(f"{run_dir / taken[0]} is not from a raymega run; move it, or set another run.dir")


def describe_run(run_dir: Place, job: Job, digest: str, resumed: bool) -> RunInfo:
    """Write the folder's description. With no checkpoint to continue, another recipe makes it another run."""
    info = read_info(run_dir)
    fresh = info is None or (not resumed and info.recipe != digest)
    if info is None or fresh:
        info = RunInfo(uuid.uuid4().hex, digest)
        info.write(run_dir)
    # Consent to a change is given for one command, not stored for the next.
    config = replace(job.config, run=replace(job.config.run, accept_changes=False))
    (run_dir / CONFIG).write(dump_config(config).encode())
    if job.data.tokenizer is not None and (fresh or not resumed):
        with tempfile.TemporaryDirectory() as scratch:
            job.data.tokenizer.save(scratch)
            for file in Path(scratch).iterdir():
                (run_dir / TOKENIZER / file.name).write(file.read_bytes())
    return info
