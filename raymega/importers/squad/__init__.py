"""NVIDIA's SQuAD fine-tuning: a script that starts `run_squad.py`, or a file of presets for one."""

import re

from raymega.errors import UserError
from raymega.importers.draft import Draft
from raymega.importers.readers import flag_sheet
from raymega.importers.sheet import Sheet
from raymega.importers.source import Source
from raymega.importers.squad.flags import SWITCHES, map_flags
from raymega.importers.squad.presets import has_presets, read_preset


def matches(source: Source) -> bool:
    return _starts_program(source.text) or has_presets(source.text)


def convert(source: Source) -> Draft:
    draft = Draft("squad")
    read = _read_command if _starts_program(source.text) else read_preset
    map_flags(source, *read(source, draft))
    return draft


def _read_command(source: Source, draft: Draft) -> tuple[Sheet, int]:
    if (launch := source.launch) is None:
        raise UserError(f"{source.path} starts no Python program; import the script that runs run_squad.py")
    if source.preset is not None:
        raise UserError(
            f"{source.path} has no presets; drop --preset, and give its arguments as --var 1=... --var 2=..."
        )
    if (workers := launch.world_size) is None:
        raise UserError(
            f"{source.path}, line {launch.line}: the batch is per GPU, and the number of GPUs is not known; "
            "give the variable that holds it with --var NAME=VALUE"
        )
    draft.map(f"{' '.join(launch.launchers) or 'python'}: {workers} ranks", {"cluster.workers": workers}, launch.line)
    return flag_sheet(source, launch, draft, SWITCHES), workers


def _starts_program(text: str) -> bool:
    return bool(re.search(r"--(train|predict)_file\b", text) and re.search(r"squad|--doc_stride", text, re.IGNORECASE))
