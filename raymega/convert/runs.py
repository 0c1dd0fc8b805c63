"""The weights in one of raymega's own checkpoints."""

from functools import partial

import numpy as np

from raymega.checkpoint.manifest import FILE, StoredTensor, read_box, read_manifest
from raymega.checkpoint.store import Store
from raymega.config.decode import encode
from raymega.config.load import load_config
from raymega.convert.source import Array, Source, Weight, family_of, split_settings, tokenizer_in
from raymega.storage import Place

_DTYPES = {"F32": np.float32, "F64": np.float64}
_OF_THE_NEW_RUN = ("init_from", "vocab_size", "max_positions", "attention_kernel")


def newest_checkpoint(folder: Place) -> Place | None:
    """Return `folder` if it is a checkpoint, or its newest if it is a run."""
    if (folder / FILE).stat():
        return folder
    steps = Store(folder).steps()
    return Store(folder).folder(steps[-1]) if steps else None


def open_checkpoint(folder: Place) -> Source:
    manifest = read_manifest(folder)
    config = load_config(manifest.config)
    weights = {
        name.removeprefix("weights/"): Weight(tuple(tensor.shape), partial(_assemble, folder, tensor))
        for name, tensor in manifest.tensors.items()
        if name.startswith("weights/")
    }
    given = {key: value for key, value in encode(config.model).items() if value is not None}
    fixed, defaults = split_settings({key: value for key, value in given.items() if key not in _OF_THE_NEW_RUN})
    fingerprint = manifest.fingerprint.get("tokenizer")
    if fingerprint is None and "vocab_size" in given:
        defaults["vocab_size"] = given["vocab_size"]
    tokenizer = tokenizer_in(folder.parent.parent / "tokenizer") if folder.parent.name == "checkpoints" else None
    family = family_of(config.task.kind)
    return Source(str(folder), family, weights, fixed, defaults, tokenizer, fingerprint, config.data.tokenizer)


def _assemble(folder: Place, tensor: StoredTensor) -> Array:
    whole: Array = np.zeros(tensor.shape, _DTYPES[tensor.dtype])
    for box in tensor.boxes:
        with (folder / box.file).reader() as file:
            part = np.frombuffer(read_box(folder, file, box), whole.dtype).reshape(box.shape)
        whole[tuple(slice(start, start + size) for start, size in zip(box.offset, box.shape, strict=True))] = part
    return whole
