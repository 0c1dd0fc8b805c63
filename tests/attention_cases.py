"""Calls of attention that between them use every option."""

from dataclasses import replace

from raymega.model.kernels.compare import AttentionCase

# The blocks have 16 to 128 rows, so these lengths are one, a block exactly, and one past a block.
_BASE = AttentionCase((1, 129, 64), 1, 1, 64, 0.125, rate=0.1)
_DOCUMENTS = [0] + [0] * 65 + [1] + [2] * 63 + [0] * 31 + [1] * 33
NAMED_CASES = {
    "bidirectional": _BASE,
    "no dropout": replace(_BASE, lengths=(65, 1), rate=0.0),
    "causal": replace(_BASE, lengths=(1, 257), causal=True),
    "cross": replace(_BASE, lengths=(65, 1, 0, 17), key_lengths=(1, 129, 5, 33)),
    "documents": replace(_BASE, causal=True, documents=_DOCUMENTS),
    "a document that resumes": replace(_BASE, lengths=(66, 4), documents=[0, 1] * 33 + [0, 0, 1, 1]),
    "grouped queries": replace(_BASE, lengths=(65, 1), num_heads=4, num_kv_heads=2, first_head=4, causal=True),
    "window": replace(_BASE, lengths=(321,), window=150),
    "causal window": replace(_BASE, lengths=(385,), causal=True, window=200),
    "window of one": replace(_BASE, lengths=(129,), causal=True, window=1, rate=0.0),
    "bias": replace(_BASE, scale=1.0, bias=True),
    "causal bias with documents": replace(_BASE, causal=True, bias=True, documents=_DOCUMENTS),
    "head of 80": replace(_BASE, lengths=(33, 1), head_size=80),
    "head of 128": replace(_BASE, lengths=(129,), head_size=128, causal=True, bias=True),
    "head of 256": replace(_BASE, lengths=(65, 1), head_size=256),
}


def random_case(rng, longest):
    def lengths(count):
        return [rng.choice([1, 16, 17, 33, 65, rng.randint(2, longest)]) for _ in range(count)]

    num_kv_heads, queries = rng.randint(1, 2), lengths(rng.randint(1, 3))
    case = AttentionCase(
        queries,
        num_heads=num_kv_heads * rng.randint(1, 2),
        num_kv_heads=num_kv_heads,
        head_size=rng.choice([4, 8, 16, 24, 32, 64]),
        scale=rng.choice([1.0, 0.2]),
        rate=rng.choice([0.0, 0.1, 0.5]),
        first_head=rng.randrange(5),
    )
    if rng.random() < 0.25:
        return replace(case, key_lengths=lengths(len(queries)))
    documents = [rng.randrange(3) for _ in range(sum(queries))]
    return replace(
        case,
        causal=rng.random() < 0.5,
        window=rng.choice([None, rng.randint(2, longest)]),
        bias=rng.random() < 0.5,
        documents=rng.choice([None, None, sorted(documents), documents]),
    )
