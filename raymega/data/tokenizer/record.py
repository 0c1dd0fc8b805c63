"""The tokenizer that is kept beside a shard, in the folder `PREFIX.tokenizer`."""

from operator import itemgetter
from pathlib import Path

from raymega.data.cache import Snapshot
from raymega.data.indexed import Shard
from raymega.data.tokenizer.base import Tokenizer
from raymega.data.tokenizer.load import load_tokenizer
from raymega.errors import DataError
from raymega.storage import LocalPlace, object_place
from raymega.versioned import read_versioned, write_versioned

VERSION = 1


def record_path(prefix: str) -> Path:
    """Return the file that ties the tokenizer in its folder to the shard."""
    return Path(f"{prefix}.tokenizer") / "raymega.json"


def record_tokenizer(prefix: str, tokenizer: Tokenizer) -> None:
    """Store the tokenizer that made the finished shard at `prefix`."""
    path = record_path(prefix)
    tokenizer.save(path.parent)
    write_versioned(
        LocalPlace(path), VERSION, {"shard": Shard(prefix).fingerprint(), "tokenizer": tokenizer.fingerprint}
    )


def recorded_tokenizer(prefix: str) -> Tokenizer | None:
    """Return the tokenizer stored beside a shard, or None for a shard that another tool made."""
    shard = Shard(prefix)
    if not (remote := object_place(shard.prefix)):
        path = record_path(shard.prefix)
        return _read_record(shard, path, str(path.parent)) if path.is_file() else None
    record = record_path(remote.name)
    snapshot = Snapshot.take(remote.parent / record.parent.name, [record.name])
    if not snapshot.files:
        return None
    with snapshot.opened() as copy:
        return _read_record(shard, copy / record.name, str(snapshot.folder))


def _read_record(shard: Shard, path: Path, folder: str) -> Tokenizer:
    remedy = f"run `raymega prepare` again, or delete {folder} and set data.tokenizer"
    shard_fingerprint, tokenizer_fingerprint = read_versioned(
        LocalPlace(path), VERSION, itemgetter("shard", "tokenizer"), remedy
    )
    if shard_fingerprint != shard.fingerprint():
        raise DataError(f"{shard.prefix}.bin or .idx was replaced after its tokenizer was recorded; {remedy}")
    tokenizer = load_tokenizer(folder)
    if tokenizer.fingerprint != tokenizer_fingerprint:
        raise DataError(f"the vocabulary in {folder} changed after the shard was made; {remedy}")
    return tokenizer
