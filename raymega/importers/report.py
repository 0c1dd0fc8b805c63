"""The account of an import, for the terminal and as JSON."""

from dataclasses import asdict
from typing import Any

from raymega.config.check import unfilled
from raymega.config.decode import encode
from raymega.config.schema import Config
from raymega.display import printable
from raymega.importers.draft import Draft, Entry, Fate

_ORDER: tuple[Fate, ...] = ("mapped", "not needed", "assumed", "not understood", "unknown", "unsupported")
_DOUBTFUL = _ORDER[3:]


def report(draft: Draft, config: Config, origin: str, out: str) -> str:
    """What needs attention comes last, where it stays on the screen."""
    lines = [f"{origin}: {draft.dialect}, task {config.task.kind}"]
    for fate in _ORDER:
        if entries := [entry for entry in draft.entries if entry.fate == fate]:
            entries.sort(key=lambda entry: entry.line or float("inf"))
            lines += ["", f"{fate.capitalize()} ({len(entries)})", *(f"  {_row(entry)}" for entry in entries)]
    if draft.findings:
        lines += ["", "Review", *(f"  - {finding}" for finding in draft.findings)]
    lines += ["", f"Wrote {out}."]
    if keys := list(unfilled(config)):
        lines.append(f"Fill in {', '.join(keys)}.")
    if config.unsupported:
        lines.append("To train without what is unsupported, delete `unsupported` from the config.")
    return "\n".join(map(printable, [*lines, f"Then: raymega train {out}"]))


def warnings(draft: Draft) -> list[str]:
    doubtful = [f"{entry.setting}: {entry.detail}" for entry in draft.entries if entry.fate in _DOUBTFUL]
    return [printable(text) for text in (*draft.findings, *doubtful)]


def report_data(draft: Draft, config: Config, origin: str, out: str) -> dict[str, Any]:
    return {
        "file": origin,
        "dialect": draft.dialect,
        "out": out,
        "findings": draft.findings,
        "fill_in": list(unfilled(config)),
        "settings": [asdict(entry) for entry in draft.entries],
        "config": encode(config),
    }


def _row(entry: Entry) -> str:
    place = f"line {entry.line}" if entry.line else ""
    return f"{place:<9} {entry.setting:<44} {'->' if entry.fate == 'mapped' else ' :'} {entry.detail}"
