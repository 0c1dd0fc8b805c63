"""Which rank's file holds which box of each tensor.

A model repeats a few shapes in every layer and in every moment of the optimizer, and the ranks cut them all alike. So
boxes are listed for each group of such tensors, and the index grows with the ranks but hardly with the model.
"""

import itertools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class GroupBox(NamedTuple):
    """The same rectangular slice of each tensor of a group. The slices follow each other in one rank's file."""

    rank: int
    offset: list[int]
    shape: list[int]
    start: int  # the first byte of the first tensor's slice
    number: int  # of that slice, among those in the file


@dataclass(frozen=True)
class TensorGroup:
    """Tensors of one shape, and some of their boxes. A tensor that is in several groups has the boxes of them all."""

    names: list[str]
    shape: list[int]
    dtype: str  # as safetensors names it
    boxes: list[GroupBox]


class RankFile(NamedTuple):
    """A rank's file. It ends with a table that has the checksum of each slice."""

    name: str
    size: int
    num_slices: int
    crc32: int  # of that table


class RankGroup(NamedTuple):
    """A `TensorGroup` with one rank's box. Every rank sends the driver the same names, so they are packed."""

    packed_names: bytes
    shape: tuple[int, ...]
    dtype: str
    box: GroupBox


@dataclass(frozen=True)
class RankIndex:
    """What one rank wrote."""

    file: RankFile
    groups: list[RankGroup]

    def of_file(self, name: str, crc32: int) -> "RankIndex":
        """Return the index of another file with the same layout."""
        return RankIndex(self.file._replace(name=name, crc32=crc32), self.groups)


def pack_names(names: Sequence[str]) -> bytes:
    return zlib.compress(json.dumps(names).encode())


def merge(indexes: Iterable[RankIndex]) -> list[TensorGroup]:
    boxes: dict[tuple[bytes, tuple[int, ...], str], list[GroupBox]] = defaultdict(list)
    for index in indexes:
        for packed_names, shape, dtype, box in index.groups:
            boxes[packed_names, shape, dtype].append(box)
    return [
        TensorGroup(json.loads(zlib.decompress(packed_names)), list(shape), dtype, found)
        for (packed_names, shape, dtype), found in boxes.items()
    ]


def find_gap(groups: Sequence[TensorGroup]) -> str | None:
    """Name a tensor that its boxes do not cover exactly once."""
    memberships: dict[str, list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        for name in group.names:
            memberships[name].append(number)
    examples = {tuple(numbers): name for name, numbers in memberships.items()}  # the same groups mean the same boxes
    for numbers, name in examples.items():
        first = groups[numbers[0]]
        if any((groups[number].shape, groups[number].dtype) != (first.shape, first.dtype) for number in numbers):
            return f"the ranks disagree on the shape or type of {name}"
        boxes = [box for number in numbers for box in groups[number].boxes]
        if not _covers(boxes, first.shape):
            held = sum(math.prod(box.shape) for box in boxes)
            whole = math.prod(first.shape)
            return f"the boxes of {name} hold {held:,} values, and do not cover its {whole:,} exactly once"
    return None


def _covers(boxes: Sequence[GroupBox], shape: list[int]) -> bool:
    """A sum of boxes is determined by its corners, counted with alternating signs.

    So the boxes cover the tensor exactly once if, and only if, their corners cancel but for the tensor's own.
    """
    if not shape:
        return len(boxes) == 1
    offsets = np.array([[0] * len(shape), *(box.offset for box in boxes)])
    sizes = np.array([shape, *(box.shape for box in boxes)])
    if (offsets < 0).any() or (sizes < 0).any() or (offsets + sizes > shape).any():
        return False
    box_signs = np.array([-1] + [1] * len(boxes))
    corners, signs = [], []
    for far in itertools.product((0, 1), repeat=len(shape)):
        corners.append(np.ravel_multi_index(tuple((offsets + sizes * far).T), [size + 1 for size in shape]))
        signs.append(box_signs * (-1) ** sum(far))
    _, same_corner = np.unique(np.concatenate(corners), return_inverse=True)
    return not np.bincount(same_corner, np.concatenate(signs)).any()
