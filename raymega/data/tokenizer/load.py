"""Loading a tokenizer from any of the forms in which people keep one. No file is ever run or unpickled."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from raymega.data.cache import Snapshot
from raymega.data.tokenizer.backends import FastTokenizer, SentencePieceTokenizer, byte_level_bpe, wordpiece
from raymega.data.tokenizer.base import USUAL_NAMES, Tokenizer
from raymega.errors import DataError
from raymega.storage.paths import object_path
from raymega.storage.text import read_bytes, read_text

MAX_FILE_BYTES = 2**28
MAX_VOCAB_SIZE = 2**24

# In order of preference.
MODEL_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
_CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load_tokenizer(
    spec: str | os.PathLike[str], *, merges: str | os.PathLike[str] | None = None, lowercase: bool | None = None
) -> Tokenizer:
    """Load a Hugging Face name or folder, a tokenizer.json, a WordPiece or GPT-2 vocabulary, or a SentencePiece model.

    `merges` belongs to a GPT-2 vocabulary and `lowercase` to a WordPiece one; with anything else they are refused.
    """
    merges_on_disk = contextlib.nullcontext() if merges is None else _on_disk(merges)
    with _on_disk(spec) as local, merges_on_disk as local_merges:
        return _load(local, local_merges, lowercase)


@contextlib.contextmanager
def _on_disk(spec: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    """Cache a file or folder that is in object storage, with whatever is read beside it."""
    remote = object_path(spec)
    if not remote:
        yield spec
        return
    is_file = bool(remote.key and Snapshot.take(remote.parent, [remote.name]).files)
    folder = remote.parent if is_file else remote
    models = (remote.name,) if is_file else MODEL_FILES
    snapshot = Snapshot.take(folder, [*models, *_CONFIG_FILES, *_merges_names(Path(models[0]))])
    if not snapshot.files:
        raise DataError(f"tokenizer {spec} does not exist")
    with snapshot.opened() as copy:
        yield copy / remote.name if is_file else copy


def _load(spec: str | os.PathLike[str], merges: str | os.PathLike[str] | None, lowercase: bool | None) -> Tokenizer:
    path = _locate(os.fspath(spec))
    config: dict[str, Any] = {}
    if path.is_dir():
        config = _read_config(path)
        path = _model_file(path, spec)
    elif path.name in MODEL_FILES:
        config = _read_config(path.parent)
    declared = _declared_roles(config)
    content = _read_json(path) if path.suffix.lower() == ".json" else None
    is_bpe = content is not None and not isinstance(content.get("model"), dict)
    is_sentencepiece = path.suffix.lower() in (".model", ".spm")
    if merges is not None and not is_bpe:
        raise DataError(f"merges go with a GPT-2 vocabulary (vocab.json), which {path} is not; leave them out")
    if lowercase is not None and (content is not None or is_sentencepiece):
        raise DataError(f"lowercase goes with a WordPiece vocabulary (vocab.txt); {path} sets its own casing")
    if is_sentencepiece:
        return _sentencepiece(path, declared)
    if content is None:
        return FastTokenizer(_wordpiece(path, config, lowercase), declared)
    return FastTokenizer(_bpe(path, content, merges) if is_bpe else _described(path, content), declared)


def _locate(spec: str) -> Path:
    path = Path(spec).expanduser()
    if spec and os.path.exists(path):
        return path
    near = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.glob("*")], 1, 0.75)
    hint = f"; did you mean {path.parent / near[0]}?" if near else ""
    in_local_folder = "/" in spec and os.path.isdir(path.parent)
    if in_local_folder or path.suffix in (".json", ".txt", ".model", ".tokenizer") or not _HUB_NAME.fullmatch(spec):
        raise DataError(f"tokenizer {spec} does not exist{hint}")
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        return Path(snapshot_download(spec, allow_patterns=[*MODEL_FILES, *_CONFIG_FILES, "merges.txt"]))
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it uses
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise DataError(
            f"tokenizer {spec} is not a file or folder, and fetching it from the Hugging Face Hub failed ({cause})"
            + (hint or "; check the name, or give a local copy")
        ) from None


def _model_file(folder: Path, spec: str | os.PathLike[str]) -> Path:
    for name in MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"tokenizer {spec} holds none of {', '.join(MODEL_FILES)}; name the vocabulary file itself")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, limit=MAX_FILE_BYTES, what="tokenizer file"))
    except json.JSONDecodeError as error:
        raise DataError(f"tokenizer file {path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise DataError(f"tokenizer file {path} is nested too deeply") from None
    if not isinstance(content, dict):
        raise DataError(f"tokenizer file {path} must hold a JSON object")
    return content


def _read_config(folder: Path) -> dict[str, Any]:
    configs = [_read_json(folder / name) for name in _CONFIG_FILES if (folder / name).is_file()]
    return {key: value for config in configs for key, value in config.items() if value is not None}


def _declared_roles(config: Mapping[str, Any]) -> dict[str, str]:
    values = {role: config.get(f"{role}_token") for role in USUAL_NAMES}
    names = {role: value.get("content") if isinstance(value, dict) else value for role, value in values.items()}
    return {role: name for role, name in names.items() if isinstance(name, str)}


def _described(path: Path, content: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"{path} is not a tokenizer that this version of `tokenizers` reads: {error}") from None
    _check_ids(path, backend.get_vocab())
    return backend


def _check_ids(path: Path, vocabulary: Mapping[str, Any]) -> None:
    if not vocabulary:
        raise DataError(f"vocabulary {path} is empty")
    for token, index in vocabulary.items():
        if type(index) is not int or not 0 <= index < MAX_VOCAB_SIZE:
            raise DataError(f"{path} is not a vocabulary: {token[:40]!r} must map to an id below {MAX_VOCAB_SIZE:,}")


def _sentencepiece(path: Path, declared: Mapping[str, str]) -> Tokenizer:
    model = read_bytes(path, limit=MAX_FILE_BYTES, what="tokenizer file")
    try:
        if model:
            return SentencePieceTokenizer(model, declared)
    except (RuntimeError, OSError, ValueError):
        pass
    raise DataError(f"{path} is not a SentencePiece model; if there is a tokenizer.json, use that")


def _wordpiece(path: Path, config: Mapping[str, Any], lowercase: bool | None) -> tokenizers.Tokenizer:
    # Not `splitlines` or a bare `strip`: real vocabularies have entries such as U+2028.
    lines = read_text(path, limit=MAX_FILE_BYTES, what="vocabulary").rstrip("\n \t").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    unknown = next((name for name in (_declared_roles(config).get("unk"), "[UNK]", "<unk>") if name in tokens), None)
    if unknown is None:
        raise DataError(
            f"{path} is not a WordPiece vocabulary: no line reads [UNK]. Other tokenizers must end in .json or .model"
        )
    if "" in tokens:
        raise DataError(
            f"vocabulary {path}, line {tokens.index('') + 1} is blank, and line numbers are the ids; "
            "delete it, or put a placeholder such as [unused] there to keep the ids that follow"
        )
    if lowercase is None:
        cased = any(re.search("[A-Z]", token) for token in tokens if token[0] not in "[<")
        lowercase = bool(config.get("do_lower_case", not cased))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return wordpiece(vocabulary, lowercase=lowercase, strip_accents=config.get("strip_accents"), unknown=unknown)


def _bpe(path: Path, vocabulary: dict[str, Any], merges: str | os.PathLike[str] | None) -> tokenizers.Tokenizer:
    _check_ids(path, vocabulary)
    source = _merges_beside(path) if merges is None else Path(merges).expanduser()
    pairs = []
    for number, line in enumerate(read_text(source, limit=MAX_FILE_BYTES, what="merges file").split("\n"), 1):
        parts = line.split()
        if not parts or line.startswith("#version"):
            continue
        if len(parts) != 2 or not all(token in vocabulary for token in (*parts, "".join(parts))):
            raise DataError(
                f"merges file {source}, line {number}: {line[:60]!r} does not join two entries of {path} into a "
                "third; do the two files belong together?"
            )
        pairs.append((parts[0], parts[1]))
    return byte_level_bpe(vocabulary, pairs)


def _merges_names(vocabulary: Path) -> tuple[str, ...]:
    return "merges".join(vocabulary.stem.rsplit("vocab", 1)) + ".txt", "merges.txt", "vocab.bpe"


def _merges_beside(vocabulary: Path) -> Path:
    names = _merges_names(vocabulary)
    for name in names:
        if vocabulary.with_name(name).is_file():
            return vocabulary.with_name(name)
    raise DataError(
        f"{vocabulary} is a GPT-2 vocabulary, but no {names[0]} lies beside it; "
        "name the merges file with data.merges (or --merges for `raymega prepare`)"
    )
