"""Fetching a model from the Hugging Face Hub into this node's cache."""

import re
from pathlib import Path

from raymega.data.tokenizer.load import MODEL_FILES
from raymega.errors import CheckpointError
from raymega.storage.paths import StoragePath, storage_path
from raymega.weights.load.huggingface import weight_files
from raymega.weights.source import tokenizer_in

NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
_SMALL_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", *MODEL_FILES, "merges.txt"]
_FORMATS = (["model.safetensors*", "model-*.safetensors"], ["pytorch_model.bin*", "pytorch_model-*.bin"])


def fetch(spec: str) -> StoragePath:
    """Return the folder of `NAME` or `NAME@REVISION`, which is named after the commit. A cached copy is preferred."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    name, _, revision = spec.partition("@")
    cached = None
    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision or None)
        if isinstance(config, str) and _has_weights(storage_path(Path(config).parent)):
            cached = storage_path(Path(config).parent)
            if tokenizer_in(cached):
                return cached
        disable_progress_bars()
        for patterns in _FORMATS:
            folder = storage_path(
                snapshot_download(name, revision=revision or None, allow_patterns=_SMALL_FILES + patterns)
            )
            if _has_weights(folder):
                break
        return folder
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it uses
        if cached:
            return cached
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(
            f"model.init_from={spec} is not a file or folder, and fetching it from the Hugging Face Hub failed "
            f"({cause}); check the name, or give a local copy"
        ) from None


def _has_weights(folder: StoragePath) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.stat() for file in files)
