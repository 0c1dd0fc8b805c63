"""The allocator's settings and the pinned buffers of a save, as far as a CPU can check them."""

import os
from unittest.mock import patch

import pytest
import torch

from raymega.engine.process import use_expandable_segments
from raymega.engine.saver import staging_buffers
from tests.ranks import in_another_process


def allocator_calls(environment):
    original = torch._C._accelerator_setAllocatorSettings  # which refuses a setting that it does not know
    with (
        patch.dict(os.environ, environment, clear=True),
        patch.object(torch._C, "_accelerator_setAllocatorSettings", side_effect=original) as setter,
    ):
        use_expandable_segments()
    return [call.args[0] for call in setter.call_args_list]


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_configured_the_allocator(variable):
    calls = in_another_process(allocator_calls, {variable: "max_split_size_mb:128"} if variable else {})
    assert calls == ([] if variable else ["expandable_segments:True"])


def test_staging_buffers_lose_little_to_powers_of_two():
    hidden = 96  # as with 768, no size is a power of two
    block = [(3 * hidden, hidden), (hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden), *[(hidden,)] * 8]
    shapes = 3 * [(6283, hidden), *12 * block, (3,)]
    tensors = {str(n): torch.randn(shape, dtype=torch.float64 if n % 7 else None) for n, shape in enumerate(shapes)}
    buffers = staging_buffers(tensors)
    for name, tensor in tensors.items():
        buffers[name].copy_(tensor)
    torch.testing.assert_close(buffers, tensors, rtol=0, atol=0)
    blocks = {buffer.untyped_storage().data_ptr(): buffer.untyped_storage().nbytes() for buffer in buffers.values()}
    assert all(size.bit_count() == 1 for size in blocks.values())
    assert sum(blocks.values()) < 1.02 * sum(tensor.nbytes for tensor in tensors.values())
