import pickle
from itertools import pairwise

import numpy as np
import pytest

from raymega.config.schema import GptTask
from raymega.errors import ConfigError, DataError
from raymega.tasks.gpt.data import load
from tests.shared import shared_path
from tests.tasks.corpora import EOD, counting, digest, epoch, job, write, write_vocabulary

GPT = GptTask()


@pytest.fixture
def text(tmp_path):
    return write(tmp_path / "text", counting([[50]] * 20))


def starts(samples):
    return [int(sample.ids[0]) for sample in samples]


@pytest.mark.parametrize("shuffle_block", [1, 4])
def test_each_epoch_covers_the_text_once_in_a_new_order(text, shuffle_block):
    train = load(job(GPT, text, vocab_size=3000, shuffle_block=shuffle_block)).train
    epochs = [epoch(train, number) for number in (0, 1, 2, 10**12)]
    for samples in epochs:
        labels = np.sort(np.concatenate([sample.fields["labels"] for sample in samples]))
        assert (np.diff(labels) == 1).all() and len(labels) > 1000 - 2 * 16
        assert all((s.fields["labels"] == s.ids + 1).all() and s.counts == {"lm": 16} for s in samples)
        neighbours = np.mean([b - a == 16 for a, b in pairwise(starts(samples))])
        assert neighbours > 0.7 if shuffle_block == 4 else neighbours < 0.15
    assert len({tuple(np.argsort(starts(samples))) for samples in epochs}) == 4
    assert len({min(starts(samples)) for samples in epochs}) > 1


def test_samples_are_pinned_and_follow_the_seed(text):
    indices = [0, 1, 500, 10**13]
    train, other = (load(job(GPT, text, vocab_size=3000, seed=seed)).train for seed in (1, 2))
    assert digest(train.samples(indices)) == "ffff70668033262a"
    assert digest(pickle.loads(pickle.dumps(train)).samples(np.array(indices))) == digest(train.samples(indices))
    assert digest(other.samples(indices)) != digest(train.samples(indices))


@pytest.mark.parametrize("option", ["reset_positions", "reset_attention", "eod_mask_loss"])
def test_end_of_document_options(tmp_path, option):
    text = write(tmp_path / "text", counting([[2], [0], [3], [1]], eod=True), write_vocabulary(tmp_path / "vocab.txt"))
    (sample,) = load(job(GptTask(**{option: True}), text, seq_len=9)).train.samples([0])
    assert sample.ids.tolist() == [10, 11, EOD, EOD, 12, 13, 14, EOD, 15]
    found = {"reset_positions": sample.positions, "reset_attention": sample.documents, "eod_mask_loss": sample.wanted}
    expected = {
        "reset_positions": [0, 1, 2, 0, 0, 1, 2, 3, 0],
        "reset_attention": [0, 0, 0, 1, 2, 2, 2, 2, 3],
        "eod_mask_loss": [0, 1, 4, 5, 6, 8],
    }
    assert found.pop(option).tolist() == expected[option]
    assert all(other is None for other in found.values())
    if option == "eod_mask_loss":
        assert (sample.fields["labels"].tolist(), sample.counts) == ([11, EOD, 13, 14, EOD, EOD], {"lm": 6})


def test_end_of_document_options_need_the_token(tmp_path, text):
    task = GptTask(reset_attention=True)
    with pytest.raises(ConfigError, match=r"task\.reset_attention needs .* set data\.tokenizer"):
        load(job(task, text, vocab_size=3000))
    notes = load(job(task, text, tokenizer=write_vocabulary(tmp_path / "vocab.txt"))).notes
    assert any("do not all end in id 5" in note for note in notes)


def test_a_split_shorter_than_a_window(text):
    (sample,) = epoch(load(job(GPT, text, vocab_size=3000, seq_len=64, split="19,1")).valid)
    assert (len(sample.ids), sample.counts) == (49, {"lm": 49})
    assert load(job(GPT, text, vocab_size=3000, seq_len=999)).train.size == 1
    with pytest.raises(DataError, match=r"1,000 tokens, and data\.seq_len=1000 needs 1,001"):
        load(job(GPT, text, vocab_size=3000, seq_len=1000))


def test_real_shards():
    folder = shared_path("data/megatron")
    web, news = folder / "meg-gpt2-openwebtext_text_document", folder / "ag_news_prompt_inputs_document"
    tiny = {"tokenizer": str(folder / "gpt2-tiny-vocab.json"), "merges": str(folder / "gpt2-tiny-merges.txt")}
    datasets = load(job(GPT, web, seq_len=512, split="949,50,1", **tiny))
    assert datasets.vocab_size == 5000 and datasets.valid.size > 100
    assert " the " in datasets.tokenizer.decode(datasets.train.samples([0])[0].ids.tolist())
    with pytest.raises(DataError, match=r"ag_news_prompt_inputs_document\.bin holds id 250627"):
        load(job(GPT, news, **tiny))
    blend = load(job(GPT, web, news, weights=(1, 1), vocab_size=250_880)).train
    assert max(sample.ids.max() for sample in blend.samples(range(2000))) == 250_627
