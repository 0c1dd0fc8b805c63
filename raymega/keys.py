"""Stable keys, and the random numbers drawn from them.

Everything random in a run is a function of a key derived here. Only raw bit streams are used, because NumPy
keeps those fixed across versions and makes no such promise for its distributions.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

MASK64 = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_INCREMENT = 0xDA3E39CB94B95BDB5851F42D4C957F2D  # any odd number serves
_SEED = np.random.SeedSequence(0)


def derive(*parts: int | str) -> int:
    """Return a 64-bit key for a path of names and numbers, the same in every process."""
    text = "\x1f".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def fold(key: int, number: int) -> int:
    """Return the key of item `number` under `key` (SplitMix64). Several times cheaper than `derive`."""
    z = (key + (number + 1) * _GOLDEN) & MASK64
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK64
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK64
    return z ^ (z >> 31)


class Draws:
    """A random stream that is cheap to re-key: make one, then `start` it for each sample. Not thread-safe."""

    def __init__(self) -> None:
        self._bits = np.random.PCG64DXSM(_SEED)

    def start(self, key: int, skip: int = 0) -> "Draws":
        """Go to the stream that `key` names, `skip` draws in."""
        state = {"state": fold(key, 0) << 64 | key, "inc": _INCREMENT}
        self._bits.state = {"bit_generator": "PCG64DXSM", "state": state, "has_uint32": 0, "uinteger": 0}  # type: ignore[typeddict-item]
        if skip:
            self._bits.advance(skip)
        return self

    def raw(self, count: int) -> NDArray[np.uint64]:
        return self._bits.random_raw(count)

    def uniform(self, count: int) -> list[float]:
        """Return `count` numbers in [0, 1). For the few that a sample takes, NumPy's calls would cost more."""
        return [(bits >> 11) * 2.0**-53 for bits in self._bits.random_raw(count).tolist()]
