"""Running a kernel beside its plain reference, on the device and in the type that it will train in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raymega.model.dropout import dropout
from raymega.model.inputs import DropoutPlan, to_rows
from raymega.model.kernels.attend import attend, prepare_bias
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.exponentials import exponentiate
from raymega.model.kernels.pattern import Pattern
from raymega.model.kernels.reference import reference_attention

# Of the error's norm over the result's: about five times what rounding gives, and well below one wrong row's.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_TF32_TOLERANCE = 1e-2


class Disagreement(ArithmeticError):
    """A kernel's result is not the reference's."""


@dataclass(frozen=True)
class AttentionCase:
    """One call of attention, on random numbers."""

    lengths: Sequence[int]
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    key_lengths: Sequence[int] | None = None  # for cross-attention
    documents: Sequence[int] | None = None
    causal: bool = False
    window: int | None = None
    bias: bool = False
    rate: float = 0.0
    first_head: int = 0

    def pattern(self, kernels: Kernels) -> Pattern:
        plan = DropoutPlan(0, 1, self.first_head + self.num_heads)
        keys = tuple(range(len(self.lengths)))
        cross = self.key_lengths is not None
        documents = None if self.documents is None else np.array(self.documents)
        queries = to_rows(np.array(self.lengths), kernels, plan, keys, documents=documents)
        return Pattern(
            queries=queries,
            keys=to_rows(np.array(self.key_lengths), kernels, plan, keys) if cross else queries,
            scale=self.scale,
            causal=self.causal,
            window=self.window,
            cross=cross,
            joined=not cross,
            rate=self.rate,
            first_head=self.first_head,
        )


def compare_attention(case: AttentionCase, kernels: Kernels) -> None:
    """Raise `Disagreement` unless the output and every gradient are float64's, to rounding."""
    pattern = case.pattern(kernels)
    draw = _drawer(kernels)
    num_queries, num_keys = len(pattern.queries.positions), len(pattern.keys.positions)
    real = (torch.arange(num_queries, device=kernels.device) < pattern.queries.offsets[-1])[:, None, None]
    q = draw(num_queries, case.num_heads, case.head_size) / (case.scale * case.head_size**0.5)
    k, v = draw(num_keys, 2 * case.num_kv_heads, case.head_size).chunk(2, 1)  # slices, as one product gives them
    inputs = [q, k, v]
    if case.bias:  # which is as wide as a weight
        inputs.append(draw(case.num_heads, 2 * pattern.keys.longest - 1).to(torch.promote_types(q.dtype, torch.float)))
    upstream = draw(*q.shape) * real

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else prepare_bias(bias, kernels)
        return attend(q, k, v, bias, pattern, kernels) * real  # what is not finite stays so

    def exact(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return reference_attention(q, k, v, bias, pattern)

    names = ("output", "gradient of q", "gradient of k", "gradient of v", "gradient of the bias")
    wide = [each.double() for each in inputs]
    _compare(names, _results(ours, inputs, upstream), _results(exact, wide, upstream.double()), kernels)


def compare_compiled(kernels: Kernels) -> None:
    """Raise `Disagreement` unless the compiler gives the dropout masks and the exponentials that torch gives."""
    noise = to_rows(np.array([64]), kernels, DropoutPlan(0, 96, 1), (0,)).noise
    x = _drawer(kernels)(kernels.rounded(64), 96)
    labels = torch.arange(len(x), device=kernels.device)

    def both(x: Tensor) -> tuple[Tensor, ...]:
        return dropout(x, 0.5, noise, 0), *exponentiate(x, labels, 90)

    _compare(("dropout", "exponentials", "peak", "sum"), torch.compile(both)(x), both(x.double()), kernels)


def _drawer(kernels: Kernels) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(kernels.device, kernels.dtype)


def _results(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> Iterator[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    yield out.detach()
    yield from torch.autograd.grad(out, leaves, upstream)


def _compare(names: Sequence[str], ours: Iterable[Tensor], exact: Iterable[Tensor], kernels: Kernels) -> None:
    tf32 = kernels.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32
    tolerance = _TF32_TOLERANCE if tf32 else _TOLERANCES[kernels.dtype]
    for name, result, expected in zip(names, ours, exact, strict=False):
        # With a single key, some gradients are zero.
        error = ((result.double() - expected).norm() / expected.norm().clamp(min=1)).item()
        if not error <= tolerance:
            raise Disagreement(f"its {name} is off by {error:.1e}, and rounding explains {tolerance:.0e}")
