"""The tile that each Triton program works in.

The table is fixed, never tuned at run time, so that a resumed run rounds as the first did. It was chosen from the
compiler's report, which `benchmarks/registers.py` prints: no spills at head sizes 64 and 128, and outside Hopper no
more than the 99 KiB of shared memory that the smaller cards have.
"""

from typing import Literal, NamedTuple

Program = Literal["forward", "query_gradient", "key_value_gradient"]


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # blocks whose loads are in flight


# By the bytes in one padded head, up to this many.
_PLAIN: dict[tuple[Program, int], Tile] = {
    ("forward", 128): Tile(128, 64, 8, 3),
    ("forward", 256): Tile(128, 32, 8, 3),
    ("forward", 512): Tile(64, 32, 4, 2),
    ("query_gradient", 128): Tile(64, 64, 4, 3),
    ("query_gradient", 256): Tile(64, 32, 4, 2),
    ("query_gradient", 512): Tile(32, 32, 4, 1),
    ("key_value_gradient", 128): Tile(32, 64, 4, 3),
    ("key_value_gradient", 256): Tile(16, 64, 4, 2),
    ("key_value_gradient", 512): Tile(32, 32, 4, 1),
}


def choose_tile(program: Program, width: int, itemsize: int, bias: bool, hopper: bool) -> Tile:
    size = max(128, width * itemsize)
    if size > 512:
        return Tile(16, 16, 4, 1)
    tile = _PLAIN[program, size]
    if bias and program == "query_gradient":
        tile = tile._replace(queries=min(tile.queries, tile.keys))
    return tile
