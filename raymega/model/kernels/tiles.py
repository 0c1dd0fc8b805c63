"""The tile that each Triton program works in.

The table is fixed, never tuned at run time, so that a resumed run rounds as the first did. It was chosen from the
compiler's report, which `benchmarks/registers.py` prints: no spills at head sizes 64 and 128, and outside Hopper no
more than the 99 KiB of shared memory that the smaller cards have.
"""

from typing import Literal, NamedTuple, get_args

Program = Literal["forward", "query_gradient", "key_value_gradient"]


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # blocks whose loads are in flight


_Table = dict[tuple[int, bool], tuple[Tile, Tile, Tile]]  # by the bytes of a padded head, and whether there is a bias

# One tile for each program, in their order. With a bias, `query_gradient` takes no more queries than keys, and
# `key_value_gradient` never takes more queries than it.
_HOPPER: _Table = {
    (128, False): (Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    (128, True): (Tile(64, 64, 4, 3), Tile(64, 64, 8, 2), Tile(64, 128, 8, 3)),
    (256, False): (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(16, 128, 8, 3)),
    (256, True): (Tile(128, 64, 8, 3), Tile(32, 32, 4, 2), Tile(32, 128, 8, 3)),
}
_OTHERS: _Table = {
    (128, False): (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(64, 64, 4, 3)),
    (128, True): (Tile(128, 64, 8, 3), Tile(32, 32, 4, 2), Tile(16, 64, 4, 3)),
    (256, False): (Tile(128, 32, 8, 3), Tile(64, 32, 4, 3), Tile(16, 64, 4, 3)),
    (256, True): (Tile(128, 32, 8, 3), Tile(32, 32, 4, 2), Tile(32, 64, 8, 2)),
}


def choose_tile(program: Program, width: int, itemsize: int, bias: bool, crowded: bool, hopper: bool) -> Tile:
    """`crowded` says that grouped queries or a mask of documents need registers of their own."""
    size = max(128, width * itemsize)
    if size > 512:
        return Tile(16, 16, 4, 1)
    if size > 256 or itemsize > 2:
        return Tile(32, 32, 4, 1)
    tile = (_HOPPER if hopper else _OTHERS)[size, bias][get_args(Program).index(program)]
    if crowded and program == "key_value_gradient":
        return tile._replace(queries=min(tile.queries, 32))
    return tile
