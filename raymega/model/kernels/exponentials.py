"""The elementwise part of the cross-entropy.

Each form takes [tokens, rows] of logits, and returns exp(logits - peak), the peak and the sum of each token's, leaving
out its label and the rows from `num_real` on. The exponentials have the logits' type, and the rest is wide.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from raymega.model.sizes import CPU_CHUNK


def exponentiate_in_place(logits: Tensor, labels: Tensor, num_real: int) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite the logits. Half precision is widened a few tokens at a time."""
    peaks, totals = [], []
    for part, own in zip(logits.split(CPU_CHUNK), labels.split(CPU_CHUNK), strict=True):
        wide = part.to(torch.promote_types(part.dtype, torch.float32))
        if num_real < wide.shape[1]:
            wide[:, num_real:] = -torch.inf
        columns = own.clamp(0, wide.shape[1] - 1)
        wide.scatter_add_(1, columns[:, None], torch.where(columns == own, -torch.inf, 0).to(wide.dtype)[:, None])
        peaks.append(wide.amax(1).clamp_(min=torch.finfo(wide.dtype).min))
        totals.append(wide.sub_(peaks[-1][:, None]).exp_().sum(1))
        if wide is not part:
            part.copy_(wide)
    return logits, torch.cat(peaks), torch.cat(totals)


def exponentiate(logits: Tensor, labels: Tensor, num_real: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the compiler, which keeps the wide values in registers as long as nothing is scattered into them."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    left_out = (columns == labels[:, None]) | (columns >= num_real)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(left_out, -torch.inf)
    peak = wide.amax(1).clamp(min=torch.finfo(wide.dtype).min)
    exps = (wide - peak[:, None]).exp()
    return exps.to(logits.dtype), peak, exps.sum(1)


@cache
def compiled_exponentiate() -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]:
    return torch.compile(exponentiate)
