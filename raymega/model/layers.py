"""Linear layers, embeddings and norms, whole or split over a tensor group."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raymega.config.architecture import Architecture
from raymega.model.kernels.products import linear
from raymega.model.kernels.scatter import add_rows
from raymega.model.sizes import VOCAB_MULTIPLE
from raymega.parallel.collectives import reduce_from_tp
from raymega.parallel.mesh import Group
from raymega.parallel.spec import Layer, ParamSpec


class Linear(Layer):
    """With `split="out"` each rank computes some outputs. With `"in"` it takes those, and the results are summed."""

    def __init__(
        self,
        in_size: int,
        out_size: int,
        tensor: Group,
        *,
        std: float,
        bias: bool = True,
        split: Literal["in", "out"] | None = None,
    ) -> None:
        super().__init__(tensor)
        self.sums_parts = split == "in" and tensor.size > 1
        dim = {"out": 0, "in": 1, None: None}[split]
        self.weight = self.declare("weight", ParamSpec((out_size, in_size), dim, std=std))
        self.bias = self.declare("bias", ParamSpec((out_size,), 0 if split == "out" else None)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.sums_parts:
            return linear(x, self.weight, self.bias)
        y = reduce_from_tp(linear(x, self.weight, None), self.tensor)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def project(x: Tensor, layers: Sequence[Linear], head_size: int) -> Sequence[Tensor]:
    """Return each layer's output as [rows, heads, head_size]. In a compiled block, one product gives them all."""
    if len(layers) == 1 or not torch.compiler.is_compiling():
        return [layer(x).unflatten(1, (-1, head_size)) for layer in layers]
    # The compiler joins the matrices again for backward. A kept copy would undo ZeRO-3's sharding of them.
    weights = [layer.weight for layer in layers]
    weight = checkpoint(_join, x.dtype, *weights, use_reentrant=False, preserve_rng_state=False)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    y = linear(x, weight, _join(x.dtype, *biases) if biases else None)
    return y.unflatten(1, (-1, head_size)).split([len(each) // head_size for each in weights], 1)


def _join(dtype: torch.dtype, *parts: Tensor) -> Tensor:
    return torch.cat([part.to(dtype) for part in parts])


class Norm(Layer):
    def __init__(self, model: Architecture, tensor: Group) -> None:
        super().__init__(tensor)
        self.eps = model.norm_eps
        self.weight = self.declare("weight", ParamSpec((model.hidden_size,), mean=1.0))
        self.bias = self.declare("bias", ParamSpec((model.hidden_size,))) if model.norm == "layernorm" else None

    def forward(self, x: Tensor) -> Tensor:
        # The CPU's half-precision kernel sums the gradient of the gain in half precision; a GPU's sums in fp32.
        wide = torch.promote_types(x.dtype, torch.float32) if x.device.type == "cpu" else x.dtype
        shape, weight = x.shape[-1:], self.weight.to(x.dtype).to(wide)
        if self.bias is None:
            return F.rms_norm(x.to(wide), shape, weight, self.eps).to(x.dtype)
        return F.layer_norm(x.to(wide), shape, weight, self.bias.to(x.dtype).to(wide), self.eps).to(x.dtype)


class Embedding(Layer):
    """A small embedding table that every rank holds."""

    def __init__(self, num_rows: int, width: int, tensor: Group, std: float) -> None:
        super().__init__(tensor)
        self.weight = self.declare("weight", ParamSpec((num_rows, width), std=std))

    def forward(self, ids: Tensor) -> Tensor:
        return _look_up(self.weight, ids)


class VocabParallelEmbedding(Layer):
    """A matrix with a row for each token, split by rows over the tensor group."""

    def __init__(self, model: Architecture, tensor: Group) -> None:
        super().__init__(tensor)
        spec = ParamSpec((model.vocab_size, model.hidden_size), 0, VOCAB_MULTIPLE, std=model.init_std)
        self.weight = self.declare("weight", spec)
        self.first = spec.local_offset(tensor)[0]
        self.num_real = max(0, min(len(self.weight), model.vocab_size - self.first))  # rows that are not padding
        self.casts: dict[torch.dtype, Tensor] | None = None  # see `casting_once`
        self.objectives: list[Any] | None = None  # see `loss.watching_objectives`

    def cast(self, dtype: torch.dtype) -> Tensor:
        """Return the matrix in the activations' type, outside autograd."""
        if self.casts is None or dtype == self.weight.dtype:
            return self.weight.detach().to(dtype)
        if dtype not in self.casts:
            self.casts[dtype] = self.weight.detach().to(dtype)
        return self.casts[dtype]

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's row here, or any row where another rank has it, and which are here."""
        rows = ids - self.first
        return rows.clamp(0, len(self.weight) - 1), (rows >= 0) & (rows < self.num_real)

    def forward(self, ids: Tensor) -> Tensor:
        """Collective over the tensor group."""
        if self.tensor.size == 1:
            return _look_up(self.weight, ids)
        rows, here = self.locate(ids)
        return reduce_from_tp(_look_up(self.weight, rows) * here[:, None], self.tensor)


@contextlib.contextmanager
def casting_once(vocabularies: Sequence[VocabParallelEmbedding]) -> Iterator[None]:
    """Keep each matrix's cast until the block ends. The weights must not change in it."""
    for vocabulary in vocabularies:
        vocabulary.casts = {}
    try:
        yield
    finally:
        for vocabulary in vocabularies:
            vocabulary.casts = None


def gradient_of(param: Tensor) -> Tensor:
    """Return the gradient to add into. Going through autograd would cost a vocabulary-sized temporary per use."""
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    return param.grad


def _look_up(weight: Tensor, ids: Tensor) -> Tensor:
    return _LookUp.apply(weight, ids)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight, ctx.ids = weight, ids
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        add_rows(gradient_of(ctx.weight), ctx.ids, grad)
        return None, None
