"""Host memory for the copy of a rank's state that a background save writes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raymega.integers import round_up

_ALIGNMENT = 64


def staging_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a contiguous host tensor shaped like each, pinned if they are on a GPU.

    torch rounds every pinned allocation up to a power of two, which can nearly double a tensor. So the buffers are
    cut from a few blocks whose sizes are powers of two already, the largest buffer first.
    """
    sizes = {name: round_up(tensor.nbytes, _ALIGNMENT) for name, tensor in tensors.items()}
    remaining = sum(sizes.values())
    free: list[Tensor] = []  # the unused end of each block
    buffers = {}
    for name in sorted(sizes, key=lambda name: sizes[name], reverse=True):
        tensor = tensors[name]
        size = sizes[name]
        if all(len(end) < size for end in free):
            block_bytes = max(1 << (size - 1).bit_length(), 1 << (remaining.bit_length() - 1))
            free.append(torch.empty(block_bytes, dtype=torch.uint8, pin_memory=tensor.is_cuda))
        index = next(index for index, end in enumerate(free) if len(end) >= size)
        buffers[name] = free[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[index] = free[index][size:]
        remaining -= size
    return buffers
