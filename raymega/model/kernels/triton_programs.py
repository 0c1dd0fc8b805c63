"""Flash attention on packed rows, in Triton: the programs that run on the device. `triton_attention` launches them.

A program owns one block of rows of one segment and one head, and walks over the blocks on the other side. Nothing is
added atomically, so every sum has a fixed order. A segment's rows are counted from its start: `m` for queries and `n`
for keys. A query sees `BEFORE` keys before its own place and `AFTER` after it, where -1 is no limit.

Scores are left unscaled until they are exponentiated, so the bias comes divided by the scale. A weight is dropped by
the rule of `HashNoise`: the product of its row's key and its column's key is compared with a threshold.
"""

import triton
import triton.language as tl

from raymega.model.sizes import LARGEST_TILE

_LOG2_E = tl.constexpr(1.4426950408889634)
_LARGEST_TILE = tl.constexpr(LARGEST_TILE)
_VARYING = ["num_rows", "num_blocks", "bias_width", "threshold"]  # Triton would compile again for some values


@triton.jit
def _locate(num_blocks, HEADS: tl.constexpr):
    """Return this program's segment, head and block."""
    program = tl.program_id(0)
    return program // num_blocks // HEADS, program // num_blocks % HEADS, program % num_blocks


@triton.jit
def _segment(offsets, segment):
    """Return its first row, wide enough to multiply by a stride, and its length."""
    start = tl.load(offsets + segment)
    return start.to(tl.int64), tl.load(offsets + segment + 1) - start


@triton.jit
def _notes(notes, start, segment, head, length, HEADS: tl.constexpr):
    """Return where a head's notes on a segment's rows begin, and how far apart their three kinds lie.

    Each begins on a tile's border and ends on one, so that they are read in wide loads with no mask.
    """
    spacing = tl.cdiv(length, _LARGEST_TILE) * _LARGEST_TILE
    return notes + (start // _LARGEST_TILE + segment) * (_LARGEST_TILE * HEADS * 3) + head * 3 * spacing, spacing


@triton.jit
def _block(base, stride, count, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Return the addresses of a block of one head, and which of them are real."""
    rows, features = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    real = rows < count
    if SIZE < WIDTH:
        real = real & (features < SIZE)
    return base + rows * stride + features, real


@triton.jit
def _load(base, stride, count, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    addresses, real = _block(base, stride, count, ROWS, SIZE, WIDTH)
    return tl.load(addresses, real, 0.0)


@triton.jit
def _store(base, stride, count, values, SIZE: tl.constexpr):
    addresses, real = _block(base, stride, count, values.shape[0], SIZE, values.shape[1])
    tl.store(addresses, values.to(base.dtype.element_ty), real)


@triton.jit
def _walk(first, length, documents, OWN: tl.constexpr, STEP: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    """Return the blocks that the `OWN` rows from `first` see any of, and among them those that need no mask."""
    start, whole_start, stop, whole_stop = 0, 0, length, length
    if BEFORE >= 0:
        start = tl.maximum(first - BEFORE, 0) // STEP
        whole_start = tl.cdiv(tl.maximum(first + OWN - 1 - BEFORE, 0), STEP)
    if AFTER >= 0:
        stop = tl.minimum(length, first + OWN + AFTER)
        whole_stop = tl.minimum(length, first + 1 + AFTER)
    stop = tl.cdiv(stop, STEP)
    whole_start = tl.minimum(whole_start, stop)
    whole_stop = tl.maximum(whole_stop // STEP, whole_start)
    if documents is not None:
        whole_stop = whole_start
    return start, whole_start, whole_stop, stop


@triton.jit
def _count(walk, EDGE: tl.constexpr):
    start, whole_start, whole_stop, stop = walk
    count = whole_stop - whole_start
    if EDGE:
        count = stop - start - count
    return count


@triton.jit
def _nth(walk, number, EDGE: tl.constexpr):
    """The edges lie on both sides of the blocks that need no mask."""
    start, whole_start, whole_stop, _ = walk
    if EDGE:
        block = start + number + tl.where(start + number < whole_start, 0, whole_stop - whole_start)
    else:
        block = whole_start + number
    return block


@triton.jit
def _visible(m, n, num_keys, documents, start, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    """One of `m` and `n` is a column, and the other a row."""
    visible = n < num_keys
    if BEFORE >= 0:
        visible = visible & (m - n <= BEFORE)
    if AFTER >= 0:
        visible = visible & (n - m <= AFTER)
    if documents is not None:
        own = tl.load(documents + start + m, m < num_keys, 0)
        visible = visible & (own == tl.load(documents + start + n, n < num_keys, 0))
    return visible


@triton.jit
def _scores(a, b, bias, bias_width, head, m, n, PRECISION: tl.constexpr):
    scores = tl.dot(a, tl.trans(b), input_precision=PRECISION)
    if bias is not None:
        scores += tl.load(bias + (head * bias_width + bias_width // 2) - m + n)
    return scores


@triton.jit
def _drop(tile, row_keys, column_keys, threshold):
    # Given a constant zero, the compiler would select after rounding to half, at twice the instructions.
    zero = threshold.to(tile.dtype) * 0.0
    return tl.where(row_keys[:, None] * column_keys[None, :] >= threshold, tile, zero)


@triton.jit
def _add_product(total, a, b, PRECISION: tl.constexpr):
    return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def _store_diagonals(target, bias_width, tile):
    """Store the sums of a tile's diagonals: the main one and those above in a row, and those below in the next."""
    rows, columns = tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
    tl.static_assert(tile.shape[0] <= tile.shape[1])
    turned = rows[:, None] + columns[None, :]
    sheared = tl.gather(tile, turned % tile.shape[1], 1)
    above = turned < tile.shape[1]
    tl.store(target + columns, tl.sum(tl.where(above, sheared, 0.0), 0))
    tl.store(target + bias_width - tile.shape[1] + columns, tl.sum(tl.where(above, 0.0, sheared), 0))


# fmt: off
@triton.jit(do_not_specialize=_VARYING)
def forward(
    out, log_sums,
    q, k, v, q_stride, k_stride, v_stride, query_offsets, key_offsets, documents, bias, row_keys, column_keys,
    num_rows, num_blocks, bias_width, threshold,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr,
    GAIN: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    # fmt: on
    """Fill `out`, and `log_sums` with the base-2 logarithm of each softmax's denominator."""
    segment, head, block = _locate(num_blocks, HEADS)
    first = (num_blocks - 1 - block) * QUERIES  # under a causal mask, the longest walks start first
    start, length = _segment(query_offsets, segment)
    if first >= length:
        return
    key_start, num_keys = _segment(key_offsets, segment)
    m = first + tl.arange(0, QUERIES)
    queries = _load(q + (start + first) * q_stride + head * SIZE, q_stride, length - first, QUERIES, SIZE, WIDTH)
    by_row = head * num_rows + start + m
    if row_keys is not None:
        own_keys = tl.load(row_keys + by_row, m < length, 0)
    wide = log_sums.dtype.element_ty
    peak = tl.full([QUERIES], -1e30, wide)  # finite, since a row may see nothing in its first block
    total = tl.zeros([QUERIES], wide)
    result = tl.zeros([QUERIES, WIDTH], wide)
    k += head // GROUP * SIZE
    v += head // GROUP * SIZE
    walk = _walk(first, num_keys, documents, QUERIES, KEYS, BEFORE, AFTER)
    for EDGE in tl.static_range(2):
        for number in range(_count(walk, EDGE)):
            at = _nth(walk, number, EDGE) * KEYS
            n = at + tl.arange(0, KEYS)
            keys = _load(k + (key_start + at) * k_stride, k_stride, num_keys - at, KEYS, SIZE, WIDTH)
            scores = _scores(queries, keys, bias, bias_width, head, m[:, None], n[None, :], PRECISION)
            if EDGE:
                visible = _visible(m[:, None], n[None, :], num_keys, documents, start, BEFORE, AFTER)
                scores = tl.where(visible, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
            weights = tl.exp2(scores * (SCALE * _LOG2_E) - higher[:, None])
            decay = tl.exp2(peak - higher)
            total = total * decay + tl.sum(weights, 1)
            peak = higher
            if row_keys is not None:
                weights = _drop(weights, own_keys, tl.load(column_keys + n), threshold)
            values = _load(v + (key_start + at) * v_stride, v_stride, num_keys - at, KEYS, SIZE, WIDTH)
            result = _add_product(result * decay[:, None], weights, values, PRECISION)
    total = tl.where(total == 0, 1.0, total)  # a segment with no keys
    result *= (GAIN / total)[:, None]
    _store(out + ((start + first) * HEADS + head) * SIZE, HEADS * SIZE, length - first, result, SIZE)
    tl.store(log_sums + by_row, peak + tl.log2(total), m < length)


# fmt: off
@triton.jit(do_not_specialize=_VARYING)
def query_gradient(
    dq, dq_stride, diagonals, notes, grad, out, log_sums,
    q, k, v, q_stride, k_stride, v_stride, query_offsets, key_offsets, documents, bias, row_keys, column_keys,
    num_rows, num_blocks, bias_width, threshold,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr,
    GAIN: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    # fmt: on
    """Fill `dq`, this program's two rows of `diagonals`, and the `notes` on its rows for `key_value_gradient`.

    The notes are the log-sum, the softmax's correction term and the dropout key. The correction term and the diagonals
    lack the factors that every element has: the gain, and for the diagonals also the scale.
    """
    segment, head, block = _locate(num_blocks, HEADS)
    first = (num_blocks - 1 - block) * QUERIES
    start, length = _segment(query_offsets, segment)
    if first >= length:
        return
    key_start, num_keys = _segment(key_offsets, segment)
    m = first + tl.arange(0, QUERIES)
    queries = _load(q + (start + first) * q_stride + head * SIZE, q_stride, length - first, QUERIES, SIZE, WIDTH)
    place = ((start + first) * HEADS + head) * SIZE
    upstream = _load(grad + place, HEADS * SIZE, length - first, QUERIES, SIZE, WIDTH)
    outputs = _load(out + place, HEADS * SIZE, length - first, QUERIES, SIZE, WIDTH)
    wide = log_sums.dtype.element_ty
    expected = tl.sum(upstream.to(wide) * outputs.to(wide), 1) / GAIN
    by_row = head * num_rows + start + m
    log_sum = tl.load(log_sums + by_row, m < length, float("inf"))  # so that rows past the end have no weight
    own_notes, spacing = _notes(notes, start, segment, head, length, HEADS)
    tl.store(own_notes + m, log_sum)
    tl.store(own_notes + spacing + m, expected)
    if row_keys is not None:
        own_keys = tl.load(row_keys + by_row, m < length, 0)
        tl.store((own_notes + 2 * spacing).to(row_keys.dtype) + m, own_keys)
    if bias is not None:
        slot = (start + first) // QUERIES + segment  # no two blocks have the same
        diagonals += (slot * HEADS + head) * 2 * bias_width + bias_width // 2 - first
    result = tl.zeros([QUERIES, WIDTH], wide)
    k += head // GROUP * SIZE
    v += head // GROUP * SIZE
    walk = _walk(first, num_keys, documents, QUERIES, KEYS, BEFORE, AFTER)
    for EDGE in tl.static_range(2):
        for number in range(_count(walk, EDGE)):
            at = _nth(walk, number, EDGE) * KEYS
            n = at + tl.arange(0, KEYS)
            keys = _load(k + (key_start + at) * k_stride, k_stride, num_keys - at, KEYS, SIZE, WIDTH)
            values = _load(v + (key_start + at) * v_stride, v_stride, num_keys - at, KEYS, SIZE, WIDTH)
            scores = _scores(queries, keys, bias, bias_width, head, m[:, None], n[None, :], PRECISION)
            if EDGE:
                visible = _visible(m[:, None], n[None, :], num_keys, documents, start, BEFORE, AFTER)
                scores = tl.where(visible, scores, -float("inf"))
            weights = tl.exp2(scores * (SCALE * _LOG2_E) - log_sum[:, None])
            dweights = tl.dot(upstream, tl.trans(values), input_precision=PRECISION)
            if row_keys is not None:
                dweights = _drop(dweights, own_keys, tl.load(column_keys + n), threshold)
            dscores = weights * (dweights - expected[:, None])
            if bias is not None:
                _store_diagonals(diagonals + at, bias_width, dscores)
            result = _add_product(result, dscores, keys, PRECISION)
    _store(dq + (start + first) * dq_stride + head * SIZE, dq_stride, length - first, result * (SCALE * GAIN), SIZE)


# fmt: off
@triton.jit(do_not_specialize=_VARYING)
def key_value_gradient(
    dk, dv, dk_stride, notes, grad,
    q, k, v, q_stride, k_stride, v_stride, query_offsets, key_offsets, documents, bias, row_keys, column_keys,
    num_rows, num_blocks, bias_width, threshold,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr,
    GAIN: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    # fmt: on
    """Fill `dk` and `dv`, which have one stride, from every query head of the group. Tiles are [keys, queries]."""
    segment, key_head, block = _locate(num_blocks, HEADS // GROUP)
    first = block * KEYS
    key_start, num_keys = _segment(key_offsets, segment)
    if first >= num_keys:
        return
    start, length = _segment(query_offsets, segment)
    n = first + tl.arange(0, KEYS)
    keys = _load(k + (key_start + first) * k_stride + key_head * SIZE, k_stride, num_keys - first, KEYS, SIZE, WIDTH)
    values = _load(v + (key_start + first) * v_stride + key_head * SIZE, v_stride, num_keys - first, KEYS, SIZE, WIDTH)
    if row_keys is not None:
        own_keys = tl.load(column_keys + n)
    wide = notes.dtype.element_ty
    dkeys = tl.zeros([KEYS, WIDTH], wide)
    dvalues = tl.zeros([KEYS, WIDTH], wide)
    walk = _walk(first, length, documents, KEYS, QUERIES, AFTER, BEFORE)
    for EDGE in tl.static_range(2):
        for number in range(_count(walk, EDGE) * GROUP):
            head = key_head * GROUP + number % GROUP
            at = _nth(walk, number // GROUP, EDGE) * QUERIES
            m = at + tl.arange(0, QUERIES)
            their_notes, spacing = _notes(notes, start, segment, head, length, HEADS)
            queries = _load(q + (start + at) * q_stride + head * SIZE, q_stride, length - at, QUERIES, SIZE, WIDTH)
            place = ((start + at) * HEADS + head) * SIZE
            upstream = _load(grad + place, HEADS * SIZE, length - at, QUERIES, SIZE, WIDTH)
            scores = _scores(keys, queries, bias, bias_width, head, m[None, :], n[:, None], PRECISION)
            if EDGE:
                visible = _visible(m[None, :], n[:, None], num_keys, documents, start, BEFORE, AFTER)
                scores = tl.where(visible, scores, -float("inf"))
            log_sum = tl.load(their_notes + m)
            weights = tl.exp2(scores * (SCALE * _LOG2_E) - log_sum[None, :])
            dweights = tl.dot(values, tl.trans(upstream), input_precision=PRECISION)
            kept = weights
            if row_keys is not None:
                their_keys = tl.load((their_notes + 2 * spacing).to(row_keys.dtype) + m)
                kept = _drop(weights, own_keys, their_keys, threshold)
            dvalues = _add_product(dvalues, kept, upstream, PRECISION)
            expected = tl.load(their_notes + spacing + m)
            dkeys = _add_product(dkeys, kept * dweights - weights * expected[None, :], queries, PRECISION)
    place = (key_start + first) * dk_stride + key_head * SIZE
    _store(dk + place, dk_stride, num_keys - first, dkeys * (SCALE * GAIN), SIZE)
    _store(dv + place, dk_stride, num_keys - first, dvalues * GAIN, SIZE)
