"""What `torch.cuda` would ask of a driver, answered as for one H100."""

import contextlib
from types import SimpleNamespace

import numpy as np
import torch
import torch._dynamo  # these two read torch.cuda's real classes as they load
import torch.distributed.fsdp
from torch._subclasses import fake_tensor

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=79 * 2**30,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    L2_cache_size=50 * 2**20,
    warp_size=32,
)


class Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1.0


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass


def install():
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": Stream(),
        "stream": contextlib.nullcontext(),
        "get_device_name": H100.name,
        "get_device_capability": (H100.major, H100.minor),
        "get_device_properties": H100,
        "max_memory_allocated": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _returning(answer))
    for name in ("_lazy_init", "set_device", "synchronize", "manual_seed", "set_rng_state", "empty_cache"):
        setattr(torch.cuda, name, _returning(None))
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.Tensor.pin_memory = lambda tensor: tensor
    fake_tensor.FakeTensor.tolist = _ones
    fake_tensor.FakeTensor.item = lambda tensor: _ones(tensor.reshape(()))
    # Believing that there is a GPU, the fake mode would put constants and one first tensor on it.
    fake_tensor.FakeTensorMode.avoid_device_init = True
    fake_tensor.init_gpu_context = _returning(None)
    # `Module.to` swaps fake parameters in place, and refuses those to which the fake mode holds a weak reference.
    torch.utils.weakref = SimpleNamespace(getweakrefs=_returning([]))
    if torch.backends.cuda.is_built():
        torch.nn.functional.scaled_dot_product_attention = _math_attention


def _math_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """A CUDA build asks the driver which kernel to use. A CPU build falls back on this one by itself."""
    attend = torch.ops.aten._scaled_dot_product_attention_math
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _returning(answer):
    return lambda *args, **kwargs: answer


def _ones(tensor):
    return np.ones(tuple(tensor.shape), float if tensor.is_floating_point() else int).tolist()
