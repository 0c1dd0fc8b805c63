"""The tokenizer that is kept beside a shard, in the folder `PREFIX.tokenizer`."""

import json
from pathlib import Path

from raymega.data.cache import Snapshot
from raymega.data.indexed import Shard
from raymega.data.tokenizer.base import Tokenizer
from raymega.data.tokenizer.load import load_tokenizer
from raymega.errors import DataError
from raymega.storage import object_place
from raymega.text import read_text

VERSION = 1


def record_path(prefix: str) -> Path:
    """Return the file that ties the tokenizer in its folder to the shard."""
    return Path(f"{prefix}.tokenizer") / "raymega.json"


def record_tokenizer(prefix: str, tokenizer: Tokenizer) -> None:
    """Store the tokenizer that made the finished shard at `prefix`."""
    path = record_path(prefix)
    tokenizer.save(path.parent)
    record = {"version": VERSION, "shard": Shard(prefix).fingerprint(), "tokenizer": tokenizer.fingerprint}
    path.write_text(json.dumps(record, indent=2) + "\n")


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
    try:
        record = json.loads(read_text(path, limit=2**20, what="tokenizer record"))
        if record["version"] != VERSION:
            raise DataError(f"{path} has format version {record['version']}, not {VERSION}; upgrade raymega")
        shard_fingerprint, tokenizer_fingerprint = record["shard"], record["tokenizer"]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise DataError(f"{path} is damaged; {remedy}") from None
    if shard_fingerprint != shard.fingerprint():
        raise DataError(f"{shard.prefix}.bin or .idx was replaced after its tokenizer was recorded; {remedy}")
    tokenizer = load_tokenizer(folder)
    if tokenizer.fingerprint != tokenizer_fingerprint:
        raise DataError(f"the vocabulary in {folder} changed after the shard was made; {remedy}")
    return tokenizer
