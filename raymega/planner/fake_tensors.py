"""Tensors that have a shape and a type, but whose memory is never touched and so is never mapped.

torch's `FakeTensorMode` does this job too, but calls into Python whenever C++ asks a tensor for its device, which
makes a deep model take minutes. These are plain tensors, and each distinct operation is worked out only once.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_READABLE = 1024  # elements; `tolist` reads memory without asking the dispatcher


@dataclass(frozen=True)
class _Blank:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return tensor.fill_(1) if tensor.numel() <= _READABLE else tensor


@dataclass(frozen=True)
class _Argument:
    place: int | str


class FakeTensors(TorchDispatchMode):
    """Checks each operation with its meta kernel, and computes nothing.

    Every result that the host reads is 1: a finite loss and norm, and a pipeline's vote for fixed shapes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind(func)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape
            return func(*args, **kwargs)
        if any(each is not Tensor for each in types):
            return NotImplemented  # a DTensor comes back as its local part
        if kind == "free":
            return func(*args, **kwargs)
        if kind == "message":
            work = FakeWork().boxed()
            return work if len(func._schema.returns) == 1 else (args[0], work)
        key = (func, _key((args, tuple(kwargs.items())), kind == "pointwise"))
        if key not in self._results:
            self._results[key] = _infer(func, args, kwargs)
        return _build(self._results[key], args, kwargs)


@cache
def _kind(func: Any) -> str:
    if func.namespace == "c10d":
        return "message"
    views = func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default
    if views or func.namespace == "profiler" or func is torch.ops.aten._local_scalar_dense.default:
        return "free"
    return "pointwise" if torch.Tag.pointwise in func.tags else "other"


def _key(value: Any, pointwise: bool) -> Any:
    """Return all that the result's shape and type can depend on. Dropout has new constants at every site."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple([_key(each, pointwise) for each in value])
    return type(value) if pointwise and isinstance(value, int | float) else (type(value), value)


def _infer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result, with a `_Blank` for each new tensor and an `_Argument` for each written in place."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    places = {id(value): place for place, value in (*enumerate(args), *kwargs.items())}

    def describe(x: Tensor) -> Any:
        written = func._schema.is_mutable and id(x) in places
        return _Argument(places[id(x)]) if written else _Blank(tuple(x.shape), x.stride(), x.dtype, device)

    return tree_map_only(Tensor, describe, func(*args, **kwargs))


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _build(result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(result, _Blank):
        return result.make()
    if isinstance(result, _Argument):
        return args[result.place] if isinstance(result.place, int) else kwargs[result.place]
    if isinstance(result, list | tuple):
        return type(result)([_build(each, args, kwargs) for each in result])
    return result
