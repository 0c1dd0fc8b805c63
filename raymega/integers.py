"""Exact arithmetic on sizes and counts."""

import math
from itertools import pairwise


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def split_evenly(items: range, num_parts: int) -> list[range]:
    """Cut into consecutive parts whose sizes differ by at most one, the larger first."""
    size, extra = divmod(len(items), num_parts)
    edges = [part * size + min(part, extra) for part in range(num_parts + 1)]
    return [items[start:stop] for start, stop in pairwise(edges)]
