"""A plan as text."""

from collections.abc import Sequence
from dataclasses import asdict

from raymega.config.schema import LayoutConfig
from raymega.engine.memory import USABLE
from raymega.planner.cost import Cost
from raymega.planner.plan import Corpus, Plan

_SHOWN_LAYOUTS = 8


def describe(plan: Plan) -> str:
    sections = {
        "The job": _job(plan),
        f"On {plan.workers} x {plan.device.name}": _placement(plan),
        "Memory of the fullest rank": _memory(plan),
        "Layouts, best first": _layouts(plan),
        "Assumed": [f"- {each}" for each in plan.assumptions],
        "`raymega train` would refuse this config": [f"- {each}" for each in plan.refusals],
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _job(plan: Plan) -> list[str]:
    return _table(
        [
            ("parameters", f"{plan.parameters:,}, with a vocabulary of {plan.job.model.vocab_size:,}"),
            ("steps", f"{plan.steps:,}"),
            ("samples", f"{plan.samples:,}"),
            ("tokens", f"{plan.tokens:,}"),
            ("FLOPs", f"{plan.flops:.3g}"),
            ("checkpoint", _size(plan.checkpoint_bytes)),
            *(("corpus", _corpus(corpus)) for corpus in plan.corpora),
        ]
    )


def _corpus(corpus: Corpus) -> str:
    passes = "passes unknown" if corpus.passes is None else f"{corpus.passes:,.2f} passes"
    return f"{corpus.path}: {passes}" + ("" if corpus.samples is None else f", {corpus.samples:,} samples")


def _placement(plan: Plan) -> list[str]:
    cost, layout, split = plan.cost, plan.cost.layout, plan.cost.split
    sent = [f"{_size(size)} {group}" for group, size in asdict(cost.traffic).items() if size]
    return _table(
        [
            ("layout", f"tensor {layout.tensor} x pipeline {layout.pipeline} x data {split.replicas}"),
            ("micro-batches", f"{split.count} of up to {split.samples} samples"),
            ("a rank sends", f"{', '.join(sent) or 'nothing'} in a step"),
            ("time", f"{cost.seconds:.3g} s a step, {_duration(plan.hours(cost))} in all"),
        ]
    )


def _memory(plan: Plan) -> list[str]:
    kinds = [(kind.replace("_", " "), _size(size)) for kind, size in asdict(plan.cost.memory).items() if size]
    total, capacity = plan.memory_bytes_per_rank, plan.device.memory_bytes
    verdict = "fits" if plan.cost.fits else "DOES NOT FIT" if total > capacity else f"TIGHT, over {USABLE:.0%}"
    return _table([*kinds, ("total", f"{_size(total)} of {_size(capacity)}: {verdict}")])


def _layouts(plan: Plan) -> list[str]:
    rows = [
        (_size(cost.memory.total), _duration(plan.hours(cost)) if cost.fits else "too big", _overrides(plan, cost))
        for cost in plan.layouts[:_SHOWN_LAYOUTS]
    ]
    more = len(plan.layouts) - len(rows)
    return _table([("memory", "time", "overrides"), *rows]) + [f"--json lists {more} more."] * (more > 0)


def _overrides(plan: Plan, cost: Cost) -> str:
    """What turns the config's layout into this one."""
    own: LayoutConfig = plan.job.config.layout
    changed = {key: value for key, value in asdict(cost.layout).items() if value != getattr(own, key)}
    changed.pop("compile", None)
    words = [f"layout.{key}={'null' if value is None else str(value).lower()}" for key, value in changed.items()]
    return " ".join(words) or "none"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _duration(hours: float) -> str:
    return f"{hours:,.1f} h" if hours >= 1 else f"{60 * hours:.1f} min"
