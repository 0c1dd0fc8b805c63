"""A keyed permutation that is computed one position at a time and never stored."""

from math import isqrt

from raymega.integers import ceil_div
from raymega.keys import fold

_DOUBLE_ROUNDS = 3


def permute(position: int, size: int, key: int) -> int:
    """Return where the permutation of `range(size)` named by `key` sends `position`.

    This is a Feistel network on a near-square grid. The grid has a few cells more than `size`, so a value that lands
    on one of those goes round again (cycle walking).
    """
    columns = isqrt(size - 1) + 1
    rows = ceil_div(size, columns)
    while True:
        row, column = divmod(position, columns)
        for turn in range(_DOUBLE_ROUNDS):
            row = (row + fold(key, 2 * (column * _DOUBLE_ROUNDS + turn))) % rows
            column = (column + fold(key, 2 * (row * _DOUBLE_ROUNDS + turn) + 1)) % columns
        position = row * columns + column
        if position < size:
            return position


def permute_blocks(position: int, size: int, key: int, block: int) -> int:
    """Like `permute`, but runs of `block` neighbours stay together. What is left over after whole runs comes last."""
    if block == 1:
        return permute(position, size, key)
    number, within = divmod(position, block)
    if number < size // block:
        position = permute(number, size // block, key) * block + within
    # The rotation gives each key its own runs and its own leftover.
    return (position + fold(key, -1)) % size
