"""Adding rows into a table, as an embedding's gradient does, in a fixed order."""

import torch
from torch import Tensor

_RUN = 64  # repeats of a row that are added one after another


def add_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    """`target[rows] += values`, with repeated rows added in a fixed order."""
    if target.device.type == "cpu":
        target.index_add_(0, rows, values)
    else:
        add_rows_in_runs(target, rows, values)


def add_rows_in_runs(target: Tensor, rows: Tensor, values: Tensor) -> None:
    """A segmented sum in two levels.

    On a GPU `index_add_` races, and so may an embedding's own backward. `index_put_` sorts, but then adds a row's
    repeats one by one, and a token type or [MASK] has thousands. So short runs of them are summed first, side by side.
    """
    ordered, order = rows.sort(stable=True)
    places = torch.arange(len(rows), device=rows.device)
    runs = ((ordered != ordered.roll(1)) | (places % _RUN == 0)).cumsum(0) - 1
    # Counting the runs would wait for the device. Those left over stay zero, and are spread over the table.
    most = min(len(rows), len(target) + len(rows) // _RUN + 1)
    run_rows = (places[:most] % len(target)).scatter_(0, runs, ordered)
    sums = values.new_zeros(most, *values.shape[1:])
    sums.index_put_((torch.empty_like(runs).scatter_(0, order, runs),), values, accumulate=True)
    target.index_put_((run_rows,), sums, accumulate=True)
