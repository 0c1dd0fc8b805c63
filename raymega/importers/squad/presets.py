"""A file of shell functions, each of which prints the positional arguments of `run_squad.sh`."""

import re
from dataclasses import replace

from raymega.errors import UserError
from raymega.importers.draft import Draft
from raymega.importers.readers import word_cell
from raymega.importers.sheet import Cell, Sheet, count
from raymega.importers.source import Source

_POSITIONS = (
    *("init_checkpoint", "num_train_epochs", "train_batch_size", "learning_rate", "precision", "num_gpu", "seed"),
    *("squad_dir", "vocab_file", "output_dir", "mode", "config_file", "max_steps"),
)
_REQUIRED = 10
_WARMUP_AT = 4  # where later versions of run_squad.sh take the warm-up


def has_presets(text: str) -> bool:
    function = re.search(r"^[ \t]*(function[ \t]+\w+|[\w.-]+[ \t]*\(\))", text, re.MULTILINE)
    return bool(function and re.search(r"\becho\b", text) and re.search(r"\bsquad_dir=", text, re.IGNORECASE))


def read_preset(source: Source, draft: Draft) -> tuple[Sheet, int]:
    """Return the flags that `run_squad.sh` would make of the chosen preset, and its number of GPUs."""
    cells = _arguments(source, draft)
    sheet = Sheet(draft, source.path, cells, joint=" ")
    workers = sheet.need("--num_gpu", "cluster.workers", count)
    precision = sheet.get("--precision", str)
    _review_name(str(source.preset), precision, workers, draft)
    folder, mode = cells.pop("--squad_dir"), str(cells.pop("--mode", Cell("train eval")).value)
    del cells["--num_gpu"]
    cells |= {
        "--train_file": replace(folder, value=f"{folder.value}/train-v1.1.json"),
        "--predict_file": replace(folder, value=f"{folder.value}/dev-v1.1.json"),
        "--do_lower_case": Cell(True, file="run_squad.sh"),
        "--max_seq_length": Cell(384, file="run_squad.sh"),
        "--doc_stride": Cell(128, file="run_squad.sh"),
    }
    if mode not in ("eval", "prediction"):
        cells["--do_train"] = Cell(True, file="run_squad.sh")
    if mode != "train":
        cells["--do_predict"] = Cell(True, file="run_squad.sh")
    return Sheet(draft, source.path, cells, joint=" "), workers


def _arguments(source: Source, draft: Draft) -> dict[str, Cell]:
    names = source.script.functions
    if source.preset not in names:
        problem = "holds presets" if source.preset is None else f"has no preset {source.preset}"
        raise UserError(f"{source.path} {problem}; choose one with --preset: {', '.join(names)}")
    commands = source.script.call(str(source.preset)).commands
    words = [word for command in commands if command.words[0].text == "echo" for word in command.words[1:]]
    positions = list(_POSITIONS)
    if len(words) > _WARMUP_AT and re.fullmatch(r"[\d.]+", words[_WARMUP_AT].text):
        positions.insert(_WARMUP_AT, "warmup_proportion")
    else:
        draft.findings.append(
            "The preset prints no warm-up. Since 2022 run_squad.sh takes one as its fifth argument, and would read "
            "every later value in the wrong place. The older order is used here."
        )
    if not len(positions) - len(_POSITIONS) + _REQUIRED <= len(words) <= len(positions):
        raise UserError(
            f"{source.path}{f', line {words[0].line}' if words else ''}: {source.preset} prints {len(words)} values; "
            f"make it print {', '.join(_POSITIONS[:_REQUIRED])}"
        )
    return {f"--{name}": word_cell(word) for name, word in zip(positions, words, strict=False)}


def _review_name(name: str, precision: str, workers: int, draft: Draft) -> None:
    if (claimed := re.search(r"fp16|fp32|tf32|bf16", name)) and claimed[0] != precision:
        draft.findings.append(f"Despite its name, {name} runs in {precision}, not {claimed[0]}.")
    if (gpus := re.search(r"(\d+)gpu", name)) and gpus[1] != str(workers):
        draft.findings.append(f"Despite its name, {name} starts {workers} GPUs, not {gpus[1]}.")
