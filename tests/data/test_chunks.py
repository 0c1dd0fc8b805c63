import pickle
import random

import pytest

from raymega.data.chunks import BLOCK_DOCUMENTS, Chunks
from raymega.data.indexed import Shard
from raymega.data.shard_writer import write_shard


def shard_of(folder, sentence_lengths):
    prefix = str(folder / "text")
    write_shard(prefix, [[[1] * length for length in document] for document in sentence_lengths], 10)
    return Shard(prefix)


@pytest.mark.parametrize("target", [5, 6, 8, 12, 61])
@pytest.mark.parametrize(("min_sentences", "trailer"), [(1, 0), (2, 0), (2, 1)])
def test_chunks_tile_the_usable_documents(tmp_path, target, min_sentences, trailer):
    draw = random.Random(target)
    lengths = [[draw.choice([1, 2, 3, 7, 20, 90]) for _ in range(draw.randint(1, 6))] for _ in range(60)]
    chunks = Chunks(shard_of(tmp_path, lengths), range(3, 58), target, min_sentences=min_sentences, trailer=trailer)
    number, origin = 0, sum(map(sum, lengths[:3]))
    for document in lengths[3:58]:
        length = sum(document) - trailer
        if min(length, len(document)) >= min_sentences:
            siblings = range(number, number + -(-length // target))
            sentence_starts = [origin + sum(document[:count]) for count in range(len(document))]
            reached = origin
            for chunk in map(chunks.__getitem__, siblings):
                assert (chunk.start, chunk.siblings) == (reached, siblings)
                assert min_sentences <= chunk.stop - chunk.start <= 1.5 * target
                assert chunk.breaks == [start for start in sentence_starts if chunk.start < start < chunk.stop]
                reached = chunk.stop
            assert reached == origin + length
            number = siblings.stop
        origin += sum(document)
    assert len(chunks) == number


def test_cuts_move_to_sentence_boundaries(tmp_path):
    chunks = Chunks(shard_of(tmp_path, [[11] * 100]), range(1), 60)
    assert all(chunk.start % 11 == 0 for chunk in chunks)


def test_a_long_sentence_is_cut_and_not_dropped(tmp_path):
    chunks = Chunks(shard_of(tmp_path, [[995, 5]]), range(1), 100)
    assert [chunk.stop - chunk.start for chunk in chunks] == [100] * 10


def test_chunks_are_found_across_blocks_of_which_some_are_unusable(tmp_path):
    lengths = [[2, 2]] * (BLOCK_DOCUMENTS - 1) + [[4]] * (2 * BLOCK_DOCUMENTS) + [[2, 2]] * 5
    chunks = Chunks(shard_of(tmp_path, lengths), range(1, len(lengths)), 8, min_sentences=2)
    pickled = pickle.dumps(chunks)
    expected = [4 * number for number, document in enumerate(lengths) if number and len(document) == 2]
    assert [chunk.start for chunk in pickle.loads(pickled)] == expected
    assert (chunks.num_usable_documents, chunks.num_tokens) == (len(expected), 4 * (len(lengths) - 1))
    assert len(pickled) < 1000


def test_documents_of_very_many_sentences(tmp_path):
    chunks = Chunks(shard_of(tmp_path, [[2] * 1000, [], [5] * 600]), range(3), 1000)
    assert [(chunk.start, chunk.stop) for chunk in chunks] == [(n, n + 1000) for n in range(0, 5000, 1000)]
