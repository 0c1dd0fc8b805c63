import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raymega.config.schema import BertTask
from raymega.errors import ConfigError, DataError
from raymega.tasks.bert.data import load
from tests.shared import golden, shared_path
from tests.tasks.corpora import CLS, EOD, MASK, SEP, counting, digest, epoch, job, write, write_vocabulary

FSI = "data/megatron/fsi-en-bert-large-cased-small3-win10_text_sentence"


@pytest.fixture
def corpus(tmp_path):
    vocabulary = write_vocabulary(tmp_path / "vocab.txt")
    return lambda lengths, **options: write(tmp_path / "text", counting(lengths, **options), vocabulary)


def segments(sample):
    """Undo the masking, check the layout, and return the text between the special tokens."""
    labels = sample.fields["labels"]
    assert (sample.wanted[0], labels[0], sample.counts["lm"]) == (0, -1, len(labels) - 1)
    assert (np.diff(sample.wanted) > 0).all() and not np.isin(labels, [CLS, SEP]).any()
    ids = sample.ids.copy()
    ids[sample.wanted[1:]] = labels[1:]
    parts = np.split(ids[1:], (ids[1:-1] == SEP).nonzero()[0] + 1)
    assert ids[0] == CLS and all(len(part) > 1 and part[-1] == SEP for part in parts)
    assert sample.types.tolist() == [0, *(number for number, part in enumerate(parts) for _ in part)]
    return [part[:-1].tolist() for part in parts]


def test_order_swaps_the_halves_at_a_sentence_boundary(corpus):
    train = load(job(BertTask(short_seq_prob=0), corpus([[4] * 6] * 50))).train
    seen = []
    for sample in epoch(train):
        first, second = segments(sample)
        (swapped,) = sample.fields["sentence_label"]
        text = second + first if swapped else first + second
        assert text == list(range(text[0], text[0] + 12)) and len(first) % 4 == 0
        assert sample.counts == {"lm": 1, "sentence": 1}
        seen += text
    assert sorted(seen) == list(range(10, 1210))


def test_next_takes_half_of_its_second_segments_from_another_document(corpus):
    train = load(job(BertTask(sentence_task="next"), corpus([[5] * 8] * 3))).train
    samples = train.samples(range(400))
    for sample in samples:
        first, second = segments(sample)
        elsewhere = (first[0] - 10) // 40 != (second[0] - 10) // 40
        assert sample.fields["sentence_label"].tolist() == [elsewhere] and len(sample.ids) <= 16
        assert elsewhere or first[-1] < second[0]
    assert 160 < sum(sample.fields["sentence_label"][0] for sample in samples) < 240


def test_next_needs_two_documents(corpus):
    text = corpus([[5, 5]] * 3)
    datasets = load(job(BertTask(sentence_task="next"), text, split="2,1"))
    assert datasets.valid is None and any("two documents" in note for note in datasets.notes)
    with pytest.raises(DataError, match="two documents"):
        load(job(BertTask(sentence_task="next"), text, split="1,2"))


def test_whole_documents_serve_without_a_sentence_task(corpus):
    text = corpus([[1], [14], [15], [600]], eod=True)
    with pytest.raises(DataError, match=r"0 of the 4 documents.*raymega prepare --sentences.*task\.sentence_task=none"):
        load(job(BertTask(), text))
    samples = epoch(load(job(BertTask(sentence_task="none", short_seq_prob=0), text)).train)
    assert all(set(sample.fields) == {"labels"} and set(sample.counts) == {"lm"} for sample in samples)
    seen = [token for sample in samples for token in segments(sample)[0]]
    assert EOD not in seen and sorted(seen) == list(range(10, 640))


def test_the_usable_share_is_reported(corpus):
    notes = load(job(BertTask(), corpus([[10], [5, 600], [20], []]))).notes
    assert any("1 of 4 documents are usable, with 605 of 635 tokens" in note for note in notes)


def test_masking_options(corpus):
    text = corpus([[25] * 5] * 20)

    def chosen(**options):
        samples = epoch(load(job(BertTask(short_seq_prob=0, **options), text, seq_len=128)).train)
        return [set(sample.fields["labels"][1:].tolist()) for sample in samples]

    def broken_words(sets):  # one that begins a sentence stands alone if it also begins a segment
        return sum(
            token % 4 == 0 and token % 25 != 10 and token - 1 not in tokens for tokens in sets for token in tokens
        )

    def runs(sets):
        return sum(token - 1 not in tokens for tokens in sets for token in tokens)

    assert set(map(len, chosen())) == {18}
    assert set(map(len, chosen(max_predictions=20))) == {19}
    assert set(map(len, chosen(max_predictions=5))) == {5}
    assert set(map(len, chosen(mask_prob=0.4))) == {50}
    assert broken_words(chosen()) == 0 < broken_words(chosen(whole_word=False))
    assert runs(chosen(max_ngram=1)) > 1.2 * runs(chosen()) > 1.44 * runs(chosen(max_ngram=10))


def test_some_samples_are_short(corpus):
    samples = load(job(BertTask(short_seq_prob=0.3), corpus([[25] * 5] * 4), seq_len=128)).train.samples(range(500))
    assert all(len(segments(sample)) == 2 for sample in samples)
    assert np.mean([len(sample.ids) < 128 for sample in samples]) == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize("sentence_task", ["order", "next", "none"])
def test_the_shortest_length_works_on_ragged_text(corpus, sentence_task):
    text = corpus([[1, 1], [0, 2], [], [1, 9, 0, 1], [3, 3], [1], [30, 1], []])
    samples = load(job(BertTask(sentence_task=sentence_task), text, seq_len=8)).train.samples(range(300))
    assert all(segments(sample) and len(sample.ids) <= 8 and sample.counts["lm"] == 1 for sample in samples)
    with pytest.raises(ConfigError, match=r"data\.seq_len=7"):
        load(job(BertTask(), text, seq_len=7))


def test_a_restart_anywhere_sees_the_same_samples_and_each_epoch_new_masks(corpus):
    config = job(BertTask(), corpus([[7, 3, 12, 9, 30]] * 20), seq_len=32)
    train = load(config).train
    unbroken = train.samples(range(3 * train.size))
    for restart in (train.size * 3 // 2, 2 * train.size):
        resumed = pickle.loads(pickle.dumps(load(config).train))
        with ThreadPoolExecutor(3) as threads:
            batches = threads.map(resumed.samples, [[index] for index in range(restart, 3 * train.size)])
        assert digest([sample for (sample,) in batches]) == digest(unbroken[restart:])
    assert len({digest([sample]) for sample in unbroken}) == len(unbroken)
    assert digest(train.samples([0, 1, 500, 10**13])) == "37b222bc0dc5875c"


def test_a_tokenizer_without_a_mask_token_is_refused(tmp_path):
    vocabulary = tmp_path / "vocab.txt"
    write_vocabulary(vocabulary)
    vocabulary.write_text(vocabulary.read_text().replace("[MASK]", "mask"))
    with pytest.raises(DataError, match="needs the mask token"):
        load(job(BertTask(), write(tmp_path / "text", counting([[4, 4]])), tokenizer=str(vocabulary)))


def test_full_length_statistics_match_megatron(corpus):
    expected = golden("masking.json")["megatron_bert_full_length"]
    train = load(job(BertTask(short_seq_prob=0), corpus([[200, 200, 109]] * 5), seq_len=512)).train
    samples = train.samples(range(expected["samples"]))
    assert {sample.counts["lm"] for sample in samples} == {expected["min_predictions"], expected["max_predictions"]}
    shown = np.concatenate([sample.ids[sample.wanted[1:]] for sample in samples])
    labels = np.concatenate([sample.fields["labels"][1:] for sample in samples])
    assert np.mean(shown == MASK) == pytest.approx(expected["share_mask"], abs=0.01)
    assert np.mean(shown == labels) == pytest.approx(expected["share_unchanged"], abs=0.01)
    swapped = np.mean([sample.fields["sentence_label"] for sample in samples])
    assert swapped == pytest.approx(expected["share_swapped"], abs=0.06)


def test_little_of_a_real_corpus_is_lost():
    prefix = shared_path(FSI)
    cased = str(shared_path("data/vocab/bert-large-cased-vocab.txt"))
    samples = epoch(load(job(BertTask(short_seq_prob=0), prefix, tokenizer=cased, seq_len=128)).train)
    assert max(len(sample.ids) for sample in samples) == 128
    assert sum(len(sample.ids) - 3 for sample in samples) > 0.95 * prefix.with_suffix(".bin").stat().st_size / 2
