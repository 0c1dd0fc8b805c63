"""Noticing that a run continues on kernels that draw other dropout masks."""

from collections.abc import Mapping

from raymega.config.architecture import Architecture
from raymega.config.schema import Config
from raymega.tracking.reporter import Record


def kernels_of(start: Record, config: Config) -> dict[str, str]:
    """A start that names none is taken for a CPU's; no GPU has its masks any more."""
    unnamed = {"attention": "padded" if config.model.attention_kernel == "fused" else "blockwise", "dropout": "stream"}
    return dict(start.get("kernels", unnamed))


def masks_differ(before: Mapping[str, str], now: Mapping[str, str], model: Architecture) -> bool:
    rates = {"dropout": model.dropout, "attention": model.attention_dropout}
    return any(rate > 0 and before[part] != now[part] for part, rate in rates.items())
