"""Keyed flash attention: launching the Triton programs, as operations that autograd and the compiler know.

Triton is imported at the first launch, so that a dry run needs none.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raymega.integers import ceil_div
from raymega.model.dropout import gain_of, hashed_threshold
from raymega.model.kernels.pattern import Pattern
from raymega.model.kernels.tiles import Program, Tile, choose_tile
from raymega.model.sizes import LARGEST_TILE

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def triton_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    """`bias` is by distance, as `RelativeBias` gives it. Dropout is the hashed kind."""
    dtype = q.dtype
    queries, keys = pattern.segments
    if _INTERPRETED and dtype == torch.bfloat16:
        q, k, v = q.float(), k.float(), v.float()  # Triton's interpreter gets bf16 wrong, and says nothing
    if bias is not None:
        # Tiles are read whole, so every distance that a tile can hold needs a place.
        margin = keys.bound + LARGEST_TILE - bias.shape[1] // 2
        bias = F.pad(bias.to(_wide(dtype)) / pattern.scale, (margin, margin - 1))
    row_keys, column_keys = pattern.dropout_keys(q.shape[1]) if pattern.rate else (None, None)
    documents = pattern.documents if keys.mixed else None
    tensors = (q, k, v, bias, queries.offsets, keys.offsets, documents, row_keys, column_keys)
    settings = (queries.bound, keys.bound, *pattern.reach, pattern.scale, pattern.rate, pattern.joined)
    return _forward(*tensors, *settings)[0].to(dtype)


@dataclass(frozen=True)
class _Call:
    """The arguments of both operations, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    query_offsets: Tensor
    key_offsets: Tensor
    documents: Tensor | None
    row_keys: Tensor | None
    column_keys: Tensor | None
    query_bound: int
    key_bound: int
    before: int
    after: int
    scale: float
    rate: float
    joined: bool

    @property
    def width(self) -> int:
        """A head's size, padded to what the tensor cores take."""
        return max(16, 1 << (self.q.shape[2] - 1).bit_length())

    def tile(self, program: Program) -> Tile:
        hopper = _capability(self.q.device) == (9, 0)
        crowded = self.k.shape[1] < self.q.shape[1] or self.documents is not None
        return choose_tile(program, self.width, self.q.element_size(), self.bias is not None, crowded, hopper)

    def launch(self, program: Program, *outputs: Tensor | int | None) -> None:
        from raymega.model.kernels import triton_programs

        q, k, v = (_heads_together(part) for part in (self.q, self.k, self.v))
        tile = self.tile(program)
        num_rows, num_heads, size = q.shape
        if program == "key_value_gradient":
            num_blocks = ceil_div(self.key_bound, tile.keys)
            owners = k.shape[1]
        else:
            num_blocks = ceil_div(self.query_bound, tile.queries)
            owners = num_heads
        getattr(triton_programs, program)[((len(self.key_offsets) - 1) * owners * num_blocks,)](
            *outputs,
            q=q,
            k=k,
            v=v,
            q_stride=q.stride(0),
            k_stride=k.stride(0),
            v_stride=v.stride(0),
            query_offsets=self.query_offsets,
            key_offsets=self.key_offsets,
            documents=self.documents,
            bias=None if self.bias is None else self.bias.contiguous(),
            row_keys=None if self.row_keys is None else self.row_keys.contiguous(),
            column_keys=self.column_keys,
            num_rows=num_rows,
            num_blocks=num_blocks,
            bias_width=0 if self.bias is None else self.bias.shape[1],
            threshold=hashed_threshold(self.rate),
            HEADS=num_heads,
            GROUP=num_heads // k.shape[1],
            SIZE=size,
            WIDTH=self.width,
            SCALE=self.scale,
            GAIN=gain_of(self.rate),
            BEFORE=self.before,
            AFTER=self.after,
            PRECISION=_precision(q.dtype),
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _empty_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    q = _Call(*arguments).q
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=_wide(q.dtype))


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, log_sums = _empty_outputs(*arguments)
    _Call(*arguments).launch("forward", out, log_sums)
    return out, log_sums


def _empty_gradients(grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    """Return the bias's, then the others side by side where they have the same rows, as one product gave them."""
    call = _Call(*arguments)
    (num_rows, num_heads, size), (num_keys, num_key_heads, _) = call.q.shape, call.k.shape
    dbias = log_sums.new_empty((0,) if call.bias is None else call.bias.shape)
    if call.joined:
        return [dbias, grad.new_empty(num_rows, num_heads + 2 * num_key_heads, size)]
    return [dbias, grad.new_empty(num_rows, num_heads, size), grad.new_empty(num_keys, 2 * num_key_heads, size)]


def _apart(buffers: list[Tensor], num_heads: int, num_key_heads: int) -> tuple[Tensor, ...]:
    if len(buffers) == 1:
        return buffers[0].split([num_heads, num_key_heads, num_key_heads], 1)
    return buffers[0], *buffers[1].split([num_key_heads, num_key_heads], 1)


def _run_backward(grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    call, grad = _Call(*arguments), grad.contiguous()
    dbias, *buffers = _empty_gradients(grad, out, log_sums, *arguments)
    dq, dk, dv = _apart(buffers, call.q.shape[1], call.k.shape[1])
    assert call.tile("key_value_gradient").queries <= call.tile("query_gradient").queries  # or it would read too far
    num_heads, num_rows = log_sums.shape
    notes = log_sums.new_empty(num_rows // LARGEST_TILE + len(call.query_offsets), num_heads, 3, LARGEST_TILE)
    diagonals = None
    if call.bias is not None:
        num_slots = num_rows // call.tile("query_gradient").queries + len(call.query_offsets)
        diagonals = dbias.new_zeros(num_slots, num_heads, 2, dbias.shape[1])
    call.launch("query_gradient", dq, dq.stride(0), diagonals, notes, grad, out, log_sums)
    call.launch("key_value_gradient", dk, dv, dk.stride(0), notes, grad)
    if diagonals is not None:
        torch.mul(diagonals.sum((0, 2)), call.scale * gain_of(call.rate), out=dbias)
    return [dbias, *buffers]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_NUM_TENSORS])
    ctx.settings = inputs[_NUM_TENSORS:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, log_sums, q, k, v, bias, *rest = ctx.saved_tensors
    dbias, *buffers = _backward(grad, out, log_sums, q, k, v, bias, *rest, *ctx.settings)
    others = [None] * (len(rest) + len(ctx.settings))
    return *_apart(buffers, q.shape[1], k.shape[1]), None if bias is None else dbias, *others


def _operation(name: str, schema: str, run: Callable[..., Any], empty: Callable[..., Any]) -> Any:
    operation = torch.library.custom_op(f"raymega::{name}", run, mutates_args=(), schema=schema)
    operation.register_fake(empty)
    return operation


_NUM_TENSORS = 9
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor query_offsets, Tensor key_offsets, Tensor? documents, "
    "Tensor? row_keys, Tensor? column_keys, SymInt query_bound, SymInt key_bound, int before, int after, "
    "float scale, float rate, bool joined"
)
_forward = _operation("attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _run_forward, _empty_outputs)
_backward = _operation(
    "attention_backward",
    f"(Tensor grad, Tensor out, Tensor log_sums, {_ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _empty_gradients,
)
_forward.register_autograd(_differentiate, setup_context=_save)


def _heads_together(x: Tensor) -> Tensor:
    """The programs take any distance between rows, so a slice of a wider product is not copied."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _precision(dtype: torch.dtype) -> str:
    """Three tf32 products give fp32's accuracy on the tensor cores."""
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "tf32x3"


@cache
def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
