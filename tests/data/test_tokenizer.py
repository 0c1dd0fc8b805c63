import io
import json
import os
import pickle
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers

from raymega.data.shard_writer import write_shard
from raymega.data.tokenizer import load_tokenizer, record_tokenizer, recorded_tokenizer, train_tokenizer
from raymega.errors import DataError, UserError
from tests.shared import shared_path

KINDS = ("wordpiece", "bpe", "unigram")
CORPUS = [topics[name] for name in sorted(topics)[:12]]
TEXTS = ["Héllo, unbelievable  World!\nIt's 3.14 in 日本.", CORPUS[0]]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "\u2028", "cat", "##s"]


@pytest.fixture(scope="module")
def spm_file(tmp_path_factory):
    model = io.BytesIO()
    lines = iter("\n".join(CORPUS).splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=400, minloglevel=2)
    path = tmp_path_factory.mktemp("spm") / "own.model"
    path.write_bytes(model.getvalue())
    return path


@pytest.fixture(scope="module", params=[*KINDS, "sentencepiece"])
def tokenizer(request, spm_file):
    return train_tokenizer(CORPUS, request.param, 500) if request.param in KINDS else load_tokenizer(spm_file)


@pytest.mark.parametrize("casing", ["cased", "uncased"])
def test_wordpiece_matches_transformers(casing):
    from transformers import BertTokenizer

    path = shared_path(f"data/vocab/bert-large-{casing}-vocab.txt")
    ours, theirs = load_tokenizer(path), BertTokenizer(str(path), do_lower_case=casing == "uncased")
    assert ours.encode_batch(TEXTS) == theirs(TEXTS, add_special_tokens=False).input_ids
    assert [ours.special(role) for role in ("pad", "unk", "cls", "sep", "mask", "eod")] == [0, 100, 101, 102, 103, None]


def test_gpt2_matches_transformers(tmp_path):
    from transformers import GPT2Tokenizer

    vocabulary, merges = shared_path("data/vocab/gpt2-vocab.json"), shared_path("data/vocab/gpt2-merges.txt")
    ours, theirs = load_tokenizer(vocabulary), GPT2Tokenizer(str(vocabulary), str(merges))
    assert ours.encode_batch(TEXTS) == theirs(TEXTS).input_ids
    theirs.save_pretrained(tmp_path)
    for loaded in (ours, load_tokenizer(tmp_path)):
        assert (loaded.fingerprint, loaded.special("eod"), loaded.special("unk")) == (ours.fingerprint, 50256, None)
    with pytest.raises(DataError, match=r"line \d+: .* belong together"):
        load_tokenizer(shared_path("data/megatron/gpt2-tiny-vocab.json"), merges=merges)


def test_sentencepiece_matches_its_library(spm_file):
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(spm_file))
    ours = load_tokenizer(spm_file)
    assert ours.encode_batch(TEXTS) == theirs.encode(TEXTS)
    assert ours.special("eod") == theirs.eos_id()


def test_a_saved_tokenizer_is_the_same_here_and_in_transformers(tokenizer, tmp_path):
    from transformers import AutoTokenizer

    tokenizer.save(tmp_path)
    again, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    expected = tokenizer.encode_batch(TEXTS)
    assert again.encode_batch(TEXTS) == theirs(TEXTS, add_special_tokens=False).input_ids == expected
    assert (again.fingerprint, again.special_ids) == (tokenizer.fingerprint, tokenizer.special_ids)
    assert (len(theirs), theirs.eos_token_id) == (tokenizer.vocab_size, tokenizer.special("eod"))


def test_text_cannot_spell_a_special_token(tokenizer):
    for copy in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        [ids] = copy.encode_batch(["a [MASK] <|endoftext|></s>[SEP]"])
        assert set(ids) & tokenizer.special_ids <= {tokenizer.special("unk")}


def test_word_starts(tokenizer):
    [ids] = tokenizer.encode_batch([" the unbelievable, ridiculous object"])
    continues = tokenizer.continues_word()
    assert len(ids) > 5 and sum(~continues[ids]) == 5
    assert not continues[list(tokenizer.special_ids)].any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_tokenizer_serves_bert_and_gpt(kind):
    trained = train_tokenizer(CORPUS, kind, 300, lowercase=True)
    assert trained.vocab_size == 300
    assert {trained.special(role) for role in ("pad", "unk", "cls", "sep", "mask", "eod")} == set(range(6))
    assert trained.decode(trained.encode_batch(["The Quick Zebra"])[0]) == "the quick zebra"


def test_training_gives_the_same_bytes_on_any_number_of_threads(tmp_path):
    # More equally rare characters than the alphabet has room for, so that ties must be broken.
    texts = [*CORPUS, " ".join(chr(0x410 + i) + chr(0x3B1 + i % 20) + chr(0x4E00 + i) for i in range(150))]
    script = (
        "import json, sys; from raymega.data.tokenizer import train_tokenizer; texts = json.load(sys.stdin)\n"
        f"for kind in {KINDS}: train_tokenizer(texts, kind, 600).save(sys.argv[1] + kind)"
    )
    for threads in "14":
        command = [sys.executable, "-c", script, str(tmp_path / threads)]
        environment = os.environ | {"RAYON_NUM_THREADS": threads}
        subprocess.run(command, input=json.dumps(texts).encode(), env=environment, check=True)
    for kind in KINDS:
        one, four = ((tmp_path / f"{threads}{kind}/tokenizer.json").read_bytes() for threads in "14")
        assert one == four, kind


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    trained = train_tokenizer(CORPUS, "wordpiece", 300)
    trained.save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "limited.json"))
    assert load_tokenizer(tmp_path / "limited.json").encode_batch(TEXTS) == trained.encode_batch(TEXTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_vocabulary_saved_on_windows(tmp_path, encoding):
    (tmp_path / "vocab.txt").write_bytes(("\r\n".join(VOCABULARY) + "\r\n\r\n").encode(encoding))
    loaded = load_tokenizer(tmp_path)
    assert (loaded.vocab_size, loaded.special("pad"), loaded.encode_batch(["The cats"])) == (9, 0, [[5, 7, 8]])
    assert load_tokenizer(tmp_path, lowercase=False).encode_batch(["The cats"]) == [[1, 7, 8]]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("vocab.txt", b"a\nb\n", {}, r"no line reads \[UNK\]"),
        ("vocab.txt", b"[UNK]\n\nb\n", {}, "line 2 is blank"),
        ("vocab.txt", b"[UNK]\ncaf\xe9\n", {}, "line 2: not valid UTF-8"),
        ("vocab.txt", b"[UNK]\n", {"merges": "merges.txt"}, "merges go with"),
        ("vocab.json", b'{"a": 0}', {}, "no merges.txt lies beside it"),
        ("vocab.json", b'{"a": 0}', {"lowercase": True}, "lowercase goes with"),
        ("config.json", b'{"layers": [1]}', {}, "not a vocabulary"),
        ("tokenizer.json", b'{"model": {', {}, "line 1: not valid JSON"),
        ("tokenizer.json", b'{"model": {}}', {}, "not a tokenizer"),
        ("tokenizer.model", b"IQ== 0\n", {}, "not a SentencePiece model"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, options, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        load_tokenizer(tmp_path / name, **options)
    assert name in str(caught.value)


def test_only_a_name_that_cannot_be_a_path_goes_to_the_hub(tmp_path, monkeypatch):
    (tmp_path / "vocabs").mkdir()
    (tmp_path / "vocabs/vocab.txt").write_text("\n".join(VOCABULARY), encoding="utf-8")
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or "vocabs")
    monkeypatch.chdir(tmp_path)
    for typo in ("vocabs/vocab", "vocab.txt", "./bert", "a/b/c", ""):
        with pytest.raises(DataError, match="does not exist"):
            load_tokenizer(typo)
    assert load_tokenizer("someone/bert").vocab_size == len(VOCABULARY)
    assert asked == ["someone/bert"]


def test_a_record_notices_that_its_shard_was_replaced(tokenizer, tmp_path):
    prefix = str(tmp_path / "corpus")
    write_shard(prefix, [[[7, 8]]], tokenizer.vocab_size)
    assert recorded_tokenizer(prefix) is None
    record_tokenizer(prefix, tokenizer)
    assert recorded_tokenizer(f"{prefix}.bin").fingerprint == tokenizer.fingerprint
    write_shard(prefix, [[[7, 9]]], tokenizer.vocab_size)
    with pytest.raises(DataError, match="was replaced"):
        recorded_tokenizer(prefix)


def test_text_does_not_spell_the_special_tokens_of_another_tools_unigram_model(tmp_path):
    entries = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -5.0) for piece in "a/s>")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(entries, 2, False))  # as T5's, with no "<"
    backend.add_special_tokens(["<pad>", "</s>", "<unk>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode_batch(["a</s>a"]) == [[3, 2, 4, 5, 6, 3]]
