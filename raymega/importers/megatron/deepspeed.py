"""Megatron-DeepSpeed's JSON file, which has the last word on precision, loss scale, clipping and ZeRO."""

import re

from raymega.config.check import UNFILLED
from raymega.config.decode import flatten
from raymega.importers import deepspeed_json
from raymega.importers.loose_json import parse_json
from raymega.importers.megatron.arguments import Flags
from raymega.importers.sheet import Cell, Sheet
from raymega.importers.source import Source

_FLAG = "--deepspeed-config"
# Where the script would have put a value that is unknown: a bare variable, or the rest of the line.
_UNKNOWN = re.compile(r"(\"\s*:\s*)(\$\w+|[$<(`].*?(?=,?[ \t]*$))", re.MULTILINE)
_BATCHES = {"train_batch_size": "train.global_batch", "train_micro_batch_size_per_gpu": "layout.micro_batch"}


def open_json(sheet: Flags, source: Source) -> Sheet | None:
    if "--deepspeed" not in sheet:
        return None
    sheet.draft.dialect = "megatron-deepspeed"
    sheet.skip("--deepspeed", "raymega has its own engine")
    path = " ".join(word.text for word in sheet.words.get(_FLAG, []))
    text = source.side_text(path) if path else None
    if text is None:
        sheet.note("unknown", _FLAG, "the file was not found; put it beside the script")
        sheet.draft.findings.append(
            "DeepSpeed's JSON file is missing. Precision, clipping and ZeRO are taken from the flags, "
            "and the loss scale is raymega's."
        )
        return None
    sheet.skip(_FLAG, "its settings are listed one by one")
    name = "DeepSpeed's JSON" if sheet.cells[_FLAG].unknown else path
    values = flatten(parse_json(_UNKNOWN.sub(rf'\1"{UNFILLED}"', text), name))
    why = "the script works it out only when it runs; --var gives a variable's value"
    cells = {key: Cell(value, file=name, unknown=why * (value == UNFILLED)) for key, value in values.items()}
    return Sheet(sheet.draft, name, cells)


def map_json(sheet: Flags, json: Sheet) -> None:
    draft, before = sheet.draft, dict(sheet.draft.values)
    for name in json.pending():
        if json.cells[name].unknown and not name.startswith(("fp16.", "bf16.", "gradient_clipping")):
            json.note("unknown", name, json.cells[name].unknown)
    for name, key in _BATCHES.items():
        if name in json.pending() and key in before and json.cells[name].value not in (before[key], "auto"):
            draft.findings.append(f"{json.label(name)} disagrees with the flags, whose {before[key]} is used.")
        json.skip(name, "the flags give the batch")
    json.skip("gradient_accumulation_steps", "accumulation follows from the global batch")
    if any(name.endswith("16.enabled") for name in json.cells):
        deepspeed_json.map_precision(json)
    if "gradient_clipping" in json:
        deepspeed_json.map_clipping(json)
    if {"zero_optimization.stage", "zero_optimization"} & set(json.pending()):
        deepspeed_json.map_zero(json)
    for key in ("train.precision", "optim.clip_grad", "layout.zero"):
        if key in before and before[key] != draft.values[key]:
            draft.findings.append(f"The flags give {key}={before[key]}, but the JSON's {draft.values[key]} is used.")
    if "--loss-scale" in sheet:
        sheet.skip("--loss-scale", "DeepSpeed takes the loss scale from its JSON")
        draft.findings.append(f"{sheet.label('--loss-scale')} does nothing: DeepSpeed takes the scale from its JSON.")
    deepspeed_json.close(json)
