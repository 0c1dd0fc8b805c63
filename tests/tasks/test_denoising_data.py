import io
import pickle
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from raymega.config.schema import DenoisingTask
from raymega.data.tokenizer import load_tokenizer, train_tokenizer
from raymega.errors import ConfigError
from raymega.keys import Draws, derive
from raymega.tasks.denoising.data import load
from raymega.tasks.denoising.markers import add_markers, decoder_start_id, end_id
from raymega.tasks.denoising.mixture import mixture
from raymega.tasks.denoising.spans import corrupt
from tests.shared import golden
from tests.tasks.corpora import CLS, EOD, counting, digest, epoch, job, write, write_vocabulary

SIZE = 3000
TEXT = ["The quick brown fox jumps over the lazy dog, and then it rests. Räven sover."] * 20


def ul2(**keys):
    return DenoisingTask(kind="ul2", **keys)


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("denoising")
    documents = counting([[1], [2], [5, 9, 3], [40, 7], [13], [200], [6] * 30], eod=True)
    return write(folder / "text", documents, write_vocabulary(folder / "vocab.txt"))


def restore(sample):
    """Undo the corruption."""
    ids, labels = sample.ids.tolist(), sample.fields["labels"].tolist()
    if "denoiser" in sample.fields:
        ids = ids[1:]
        if sample.counts["lm/s"]:
            return ids + labels
    assert labels.pop() == EOD
    spans = {}
    for label in labels:
        if label >= SIZE:
            span = spans[label] = []
        else:
            span.append(label)
    assert list(spans) == [i for i in ids if i >= SIZE] == list(range(SIZE, SIZE + len(spans)))
    assert spans and all(spans.values())
    return [token for each in ids for token in spans.get(each, [each])]


@pytest.mark.parametrize("seq_len", [8, 16, 33])
@pytest.mark.parametrize(
    "task",
    [
        DenoisingTask(),
        DenoisingTask(mask_prob=0.99, mean_span=1, max_span=1, whole_word=False),
        ul2(),
        ul2(extreme_mask_prob=0.99, short_seq_prob=0.5, span_lengths="normal", extreme_span_lengths="geometric"),
    ],
)
def test_both_sides_fit_and_hold_the_text(shard, task, seq_len):
    for sample in load(job(task, shard, seq_len=seq_len)).train.samples(range(200)):
        labels, text = sample.fields["labels"], restore(sample)
        assert text == list(range(text[0], text[0] + len(text)))
        assert 0 < len(sample.ids) <= seq_len and 0 < len(labels) <= seq_len
        assert sample.decoder_ids.tolist() == [CLS, *labels[:-1]]
        expected = {"lm": len(labels)}
        if task.kind == "ul2":
            family = sample.ids[0] - SIZE - 256
            assert sample.fields["denoiser"].tolist() == [family] * len(labels)
            expected |= {f"lm/{name}": len(labels) * (n == family) for n, name in enumerate("rsx")}
        assert list(sample.counts.items()) == list(expected.items())


def test_samples_depend_on_their_position_alone(shard):
    train = load(job(ul2(), shard, seq_len=32)).train
    assert len(pickle.dumps(train)) < 20_000
    again = pickle.loads(pickle.dumps(train))
    one_by_one = [again.samples([index])[0] for index in range(60)]
    assert digest(train.samples(range(60))) == digest(one_by_one) == "93623d5360c67b82"


def test_spans_are_whole_words(shard):
    for sample in load(job(DenoisingTask(), shard, seq_len=256, split="1")).train.samples(range(50)):
        text, hidden = restore(sample), set(sample.fields["labels"].tolist())
        if len(text) > 20:
            assert all((token in hidden) == (token - 1 in hidden) for token in text[1:] if token % 4 == 0)


def test_the_mix_is_followed(shard):
    samples = load(job(ul2(mix=(3, 0, 1)), shard)).train.samples(range(800))
    shares = np.bincount([sample.fields["denoiser"][0] for sample in samples]) / 800
    assert shares[1] == 0 and shares[0] == pytest.approx(0.75, abs=0.05)


def test_joined_documents_give_every_token_once(shard):
    samples = epoch(load(job(ul2(cross_documents=True, mix=(0, 1, 0)), shard)).train)
    texts = [restore(sample) for sample in samples]
    assert {len(text) for text in texts} <= {12, 13}
    assert sorted(token for text in texts for token in text) == [EOD] * 7 + list(range(10, 470))


@pytest.mark.parametrize("length", [509, 100])
def test_statistics_are_nemos(tmp_path, length):
    expected = golden("masking.json")["ul2_statistics"][f"{length}_tokens"]
    path = write(tmp_path / "text", counting([[length]], first=11) * 2, write_vocabulary(tmp_path / "vocab.txt"))
    source = load(job(ul2(whole_word=False), path, seq_len=512)).train.sources[0]
    names = ["R", "S", "X long spans, 15%", "X short spans, 50%", "X long spans, 50%"]
    for name, denoiser in zip(names, mixture(ul2(whole_word=False)), strict=True):
        corrupter, found = replace(source.corrupter, denoisers=(denoiser,)), defaultdict(list)
        for number in range(400):
            sample = corrupter.apply(np.arange(11, 11 + length), Draws().start(derive(name, number)))
            labels = sample.fields["labels"]
            found["mean_target_tokens"].append(np.sum((labels > 10) & (labels < SIZE)))
            found["mean_spans"].append(np.sum(labels >= SIZE))
            found["mean_encoder_length"].append(len(sample.ids))
            found["mean_loss_positions"].append(len(labels) + (name == "S"))  # NeMo also trains on one pad
            if name == "S":
                found["share_with_empty_prefix"].append(len(sample.ids) == 1)
        for key, values in found.items():
            error = np.std(values) * (1 / 400 + 1 / expected[name]["samples"]) ** 0.5
            assert np.mean(values) == pytest.approx(expected[name][key], abs=3.5 * error + 0.01), (name, key)


def test_layout_is_nemos():
    source, target = corrupt(np.arange(100, 120), [(9, 10), (10, 12)], np.arange(2000, 2256))
    assert source.tolist() == [*range(100, 109), 2000, 2001, *range(112, 120)]
    assert target.tolist() == [2000, 109, 2001, 110, 111]


def test_sentinels_beyond_the_shards_type(tmp_path):
    vocabulary = write_vocabulary(tmp_path / "vocab.txt", 65_499)
    data = load(job(ul2(), write(tmp_path / "text", counting([[13], [13]]), vocabulary, 65_499)))
    assert data.vocab_size == data.tokenizer.vocab_size == 65_499 + 259
    assert {sample.ids[0] for sample in data.train.samples(range(30))} == {65_755, 65_756, 65_757}


def sentencepiece_tokenizer(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, vocab_size=60, hard_vocab_limit=False, minloglevel=2
    )
    (folder / "small.model").write_bytes(model.getvalue())
    return load_tokenizer(folder / "small.model")


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "sentencepiece"])
def test_the_widened_tokenizer_is_saved(tmp_path, kind):
    from transformers import AutoTokenizer

    base = sentencepiece_tokenizer(tmp_path) if kind == "sentencepiece" else train_tokenizer(TEXT, kind, 300)
    tokenizer, markers = add_markers(base, ul2(num_sentinels=5))
    assert [*markers.sentinels, *markers.modes] == list(range(base.vocab_size, base.vocab_size + 8))
    assert tokenizer.extends(base) and not base.extends(tokenizer)
    assert tokenizer.encode_batch(["fox <extra_id_0>"]) == base.encode_batch(["fox <extra_id_0>"])
    tokenizer.save(tmp_path / "saved")
    loaded = load_tokenizer(tmp_path / "saved")
    assert loaded.fingerprint == tokenizer.fingerprint == add_markers(loaded, ul2())[0].fingerprint
    ids = AutoTokenizer.from_pretrained(tmp_path / "saved").encode("<extra_id_r> fox <extra_id_4>")
    assert [index for index in ids if index >= base.vocab_size] == [markers.modes[0], markers.sentinels[4]]


def test_a_runs_own_tokenizer_fits_its_shards(shard, tmp_path):
    first = load(job(ul2(), shard))
    first.tokenizer.save(tmp_path)
    second = load(job(ul2(), shard, tokenizer=str(tmp_path)))
    assert second.fingerprint == first.fingerprint and digest(epoch(second.train)) == digest(epoch(first.train))


def test_t5s_own_sentinels_are_reused(tmp_path):
    entries = ["<pad>", "</s>", "[UNK]", "a", *(f"<extra_id_{n}>" for n in (2, 1, 0))]
    (tmp_path / "vocab.txt").write_text("\n".join(entries))
    tokenizer, markers = add_markers(load_tokenizer(tmp_path / "vocab.txt"), DenoisingTask())
    assert (tokenizer.vocab_size, markers.sentinels.tolist()) == (7, [6, 5, 4])
    assert (decoder_start_id(tokenizer), end_id(tokenizer)) == (0, 1)


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        (DenoisingTask(mix=(1, 0, 0)), {}, "task.mix has no effect"),
        (DenoisingTask(extreme_max_span=99), {}, "task.extreme_max_span has no effect"),
        (ul2(mix=(0, 0, 0)), {}, "all zeros"),
        (ul2(extreme_mean_span=16), {}, "task.extreme_min_span=32 is above"),
        (ul2(num_sentinels=10), {"seq_len": 512}, "set task.num_sentinels="),
        (ul2(), {"vocab_size": SIZE}, "raise it to 3259"),
        (ul2(), {"seq_len": 4}, "data.seq_len=4"),
    ],
)
def test_refusals(shard, task, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(job(task, shard, **keys))
