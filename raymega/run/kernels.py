"""Noticing that a run continues on kernels that draw other dropout masks."""

from collections.abc import Iterable, Mapping

from raymega.config.architecture import Architecture
from raymega.config.schema import Config
from raymega.tracking.reporter import Record


def last_kernels(events: Iterable[Record], config: Config) -> dict[str, str] | None:
    """Return those of the newest start. One that names none is taken for a CPU's; no GPU has its masks any more."""
    unnamed = {"attention": "padded" if config.model.attention_kernel == "fused" else "blockwise", "dropout": "stream"}
    starts = [event.get("kernels", unnamed) for event in events if event["event"] == "start"]
    return starts[-1] if starts else None


def masks_differ(before: Mapping[str, str], now: Mapping[str, str], model: Architecture) -> bool:
    rates = {"dropout": model.dropout, "attention": model.attention_dropout}
    return any(rate > 0 and before[part] != now[part] for part, rate in rates.items())
