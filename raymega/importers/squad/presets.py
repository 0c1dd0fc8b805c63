"""A file of shell functions, each of which prints the positional arguments of `run_squad.sh`."""

import re
from dataclasses import replace

from raymega.errors import UserError
from raymega.importers.conversion import Conversion
from raymega.importers.launch_file import LaunchFile
from raymega.importers.readers import word_setting
from raymega.importers.settings import Setting, Settings, count

_POSITIONS = (
    *("init_checkpoint", "num_train_epochs", "train_batch_size", "learning_rate", "precision", "num_gpu", "seed"),
    *("squad_dir", "vocab_file", "output_dir", "mode", "config_file", "max_steps"),
)
_REQUIRED = 10
_WARMUP_AT = 4  # where later versions of run_squad.sh take the warm-up


def has_presets(text: str) -> bool:
    function = re.search(r"^[ \t]*(function[ \t]+\w+|[\w.-]+[ \t]*\(\))", text, re.MULTILINE)
    return bool(function and re.search(r"\becho\b", text) and re.search(r"\bsquad_dir=", text, re.IGNORECASE))


def read_preset(launch_file: LaunchFile, conversion: Conversion) -> tuple[Settings, int]:
    """Return the flags that `run_squad.sh` would make of the chosen preset, and its number of GPUs."""
    by_name = _arguments(launch_file, conversion)
    settings = Settings(conversion, launch_file.path, by_name, separator=" ")
    workers = settings.require("--num_gpu", "cluster.workers", count)
    precision = settings.get("--precision", str)
    _review_name(str(launch_file.preset), precision, workers, conversion)
    folder = by_name.pop("--squad_dir")
    mode = str(by_name.pop("--mode", Setting("train eval")).value)
    del by_name["--num_gpu"]
    by_name |= {
        "--train_file": replace(folder, value=f"{folder.value}/train-v1.1.json"),
        "--predict_file": replace(folder, value=f"{folder.value}/dev-v1.1.json"),
        "--do_lower_case": Setting(True, file="run_squad.sh"),
        "--max_seq_length": Setting(384, file="run_squad.sh"),
        "--doc_stride": Setting(128, file="run_squad.sh"),
    }
    if mode not in ("eval", "prediction"):
        by_name["--do_train"] = Setting(True, file="run_squad.sh")
    if mode != "train":
        by_name["--do_predict"] = Setting(True, file="run_squad.sh")
    return Settings(conversion, launch_file.path, by_name, separator=" "), workers


def _arguments(launch_file: LaunchFile, conversion: Conversion) -> dict[str, Setting]:
    names = launch_file.script.functions
    if launch_file.preset not in names:
        problem = "holds presets" if launch_file.preset is None else f"has no preset {launch_file.preset}"
        raise UserError(f"{launch_file.path} {problem}; choose one with --preset: {', '.join(names)}")
    commands = launch_file.script.call(str(launch_file.preset)).commands
    words = [word for command in commands if command.words[0].text == "echo" for word in command.words[1:]]
    positions = list(_POSITIONS)
    if len(words) > _WARMUP_AT and re.fullmatch(r"[\d.]+", words[_WARMUP_AT].text):
        positions.insert(_WARMUP_AT, "warmup_proportion")
    else:
        conversion.findings.append(
            "The preset prints no warm-up. Since 2022 run_squad.sh takes one as its fifth argument, and would read "
            "every later value in the wrong place. The older order is used here."
        )
    if not len(positions) - len(_POSITIONS) + _REQUIRED <= len(words) <= len(positions):
        line = f", line {words[0].line}" if words else ""
        raise UserError(
            f"{launch_file.path}{line}: {launch_file.preset} prints {len(words)} values; "
            f"make it print {', '.join(_POSITIONS[:_REQUIRED])}"
        )
    return {f"--{name}": word_setting(word) for name, word in zip(positions, words, strict=False)}


def _review_name(name: str, precision: str, workers: int, conversion: Conversion) -> None:
    claimed = re.search(r"fp16|fp32|tf32|bf16", name)
    if claimed and claimed[0] != precision:
        conversion.findings.append(f"Despite its name, {name} runs in {precision}, not {claimed[0]}.")
    gpus = re.search(r"(\d+)gpu", name)
    if gpus and gpus[1] != str(workers):
        conversion.findings.append(f"Despite its name, {name} starts {workers} GPUs, not {gpus[1]}.")
