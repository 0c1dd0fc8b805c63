import os
import pickle
import signal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from raymega.data.indexed import Shard
from raymega.data.shard_writer import write_shard
from raymega.errors import DataError
from tests.shared import golden, shared_path

DOCUMENTS = [[[1, 2, 3], [4]], [], [[5, 6]]]


def documents(shard):
    return [[shard.sequence(i).tolist() for i in range(a, b)] for a, b in pairwise(shard.document_index)]


@pytest.fixture
def prefix(tmp_path):
    write_shard(tmp_path / "books_text_document", DOCUMENTS, 100)
    return str(tmp_path / "books_text_document")


def test_reads_every_layout_that_megatron_writes():
    for name, expected in golden("indexed/expected.json").items():
        shard = Shard(str(shared_path(f"golden/indexed/{name}")))
        assert documents(shard) == expected["documents"], name
        assert shard.tokens.dtype == expected["dtype"]
        assert shard.sizes.tolist() == expected["sizes"]
        assert shard.start(shard.num_sequences) == shard.num_tokens == sum(expected["sizes"])


def test_writes_the_bytes_that_megatron_writes(tmp_path):
    for name, expected in golden("indexed/expected.json").items():
        if expected["format"] == "MMIDIDX" and "modes" not in expected:
            write_shard(tmp_path / name, expected["documents"], int(expected["written_by"].split()[-1]))
            for file in (f"{name}.bin", f"{name}.idx"):
                assert (tmp_path / file).read_bytes() == shared_path(f"golden/indexed/{file}").read_bytes()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("meg-gpt2-openwebtext_text_document", (1000, 1000, 1_361_845)),
        ("ag_news_prompt_inputs_document", (100, 100, 5945)),
        ("fsi-en-bert-large-cased-small3-win10_text_sentence", (1000, 6433, 251_044)),
    ],
)
def test_reads_real_shards(name, counts):
    shard = Shard(str(shared_path(f"data/megatron/{name}")))
    assert (shard.num_documents, shard.num_sequences, shard.num_tokens) == counts


@pytest.mark.parametrize(
    ("vocab_size", "dtype"), [(65_499, "uint16"), (65_500, "int32"), (65_537, "int32"), (250_680, "int32")]
)
def test_high_ids_and_long_documents_survive(tmp_path, vocab_size, dtype):
    ids = [i for i in (0, 65_498, 65_535, 65_536, 250_627) if i < vocab_size]
    written = [[ids], [[7] * 70_000], [ids]]
    write_shard(tmp_path / "wide", written, vocab_size)
    shard = Shard(str(tmp_path / "wide"))
    assert shard.tokens.dtype == dtype
    assert documents(shard) == written


@pytest.mark.parametrize("wrong", [65_536, -1])
def test_an_id_outside_the_vocabulary_is_refused_and_the_old_shard_stays(prefix, wrong):
    with pytest.raises(DataError, match=f"token id {wrong} "):
        write_shard(prefix, [[[1]], [[wrong]]], 100)
    assert documents(Shard(prefix)) == DOCUMENTS
    assert len(os.listdir(Path(prefix).parent)) == 2


@pytest.mark.parametrize("failing_move", range(4))
def test_a_failed_rename_puts_the_old_shard_back(prefix, monkeypatch, failing_move):
    moves, replace = iter(range(99)), os.replace

    def flaky(source, target):
        if next(moves) == failing_move:
            raise PermissionError(13, "Permission denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(DataError, match="cannot replace"):
        write_shard(prefix, [[[9]]], 100)
    assert documents(Shard(prefix)) == DOCUMENTS


def test_ctrl_c_waits_until_all_files_are_in_place(prefix, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGINT)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            write_shard(prefix, [[[9]]], 100)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert documents(Shard(prefix)) == [[[9]]]


def test_an_empty_shard_opens(tmp_path):
    write_shard(tmp_path / "none", [], 100)
    shard = Shard(str(tmp_path / "none"))
    assert (shard.num_documents, shard.num_tokens, len(shard.tokens)) == (0, 0, 0)


def test_pickles_as_its_prefix(tmp_path):
    write_shard(tmp_path / "long", [[range(50_000)]], 50_000)
    pickled = pickle.dumps(Shard(str(tmp_path / "long.idx")))
    assert len(pickled) < 1000
    assert type(pickle.loads(pickled).tokens) is np.ndarray


def test_fingerprint_follows_content_and_not_place(prefix, tmp_path):
    write_shard(tmp_path / "copy", DOCUMENTS, 100)
    write_shard(tmp_path / "other", [*DOCUMENTS[:2], [[5, 7]]], 100)
    assert Shard(prefix).fingerprint() == Shard(str(tmp_path / "copy")).fingerprint()
    assert Shard(prefix).fingerprint() != Shard(str(tmp_path / "other")).fingerprint()


def test_fingerprint_of_a_large_shard_reaches_its_end(tmp_path):
    tokens = np.zeros(9_000_000, np.uint16)
    write_shard(tmp_path / "large", [[tokens]], 100)
    before = Shard(str(tmp_path / "large")).fingerprint()
    tokens[-1] = 1
    write_shard(tmp_path / "large", [[tokens]], 100)
    assert Shard(str(tmp_path / "large")).fingerprint() != before


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], r"\.bin has 10 bytes .* truncated"),
        (".bin", lambda data: data + data, r"\.bin has 24 bytes .* another index"),
        (".idx", lambda data: data[:-8], r"\.idx is truncated"),
        (".idx", lambda data: b"", r"\.idx is truncated"),
        (".idx", lambda data: data[:-8] + bytes(8), r"\.idx is damaged"),
        (".idx", lambda data: data[:17] + b"\6" + data[18:], "not an integer type"),
        (".idx", lambda data: b"<html>" + data, "not a Megatron index"),
        (".idx", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damage_is_named(prefix, suffix, damage, message):
    path = Path(prefix + suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        Shard(prefix)


def test_a_wrong_prefix_gets_advice(prefix, tmp_path):
    for name in ("books", "boks_text_document", ""):
        with pytest.raises(DataError, match=f"did you mean {prefix}"):
            Shard(str(tmp_path / name))
    (tmp_path / "raw.jsonl").write_text("{}")
    with pytest.raises(DataError, match="raymega prepare"):
        Shard(str(tmp_path / "raw.jsonl"))
    os.remove(f"{prefix}.bin")
    with pytest.raises(DataError, match=r"\.bin is missing"):
        Shard(prefix)
