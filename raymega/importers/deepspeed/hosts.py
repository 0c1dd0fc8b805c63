"""How many ranks the `deepspeed` launcher starts, with or without a hostfile."""

import re

from raymega.errors import UserError
from raymega.importers.conversion import Conversion
from raymega.importers.launch_command import LaunchCommand
from raymega.importers.launch_file import LaunchFile


def map_workers(launch_file: LaunchFile, launch: LaunchCommand, conversion: Conversion) -> int | None:
    workers = launch.world_size
    path = _hostfile(launch_file)
    text = launch_file.side_text(path) if path else None
    nodes = _count(launch, "num_nodes")
    gpus = _count(launch, "num_gpus")
    if path and text is not None:
        slots = _slots(text, path)
        _review_hosts(launch_file, conversion, text, slots, nodes)
        if not launch.option("include") and not launch.option("exclude"):
            workers = workers or sum(gpus or each for each in slots[:nodes])
        conversion.note("mapped", f"hostfile {path}", f"{len(slots)} hosts with {sum(slots)} slots; Ray finds its own")
    elif "deepspeed" in launch.launchers and (nodes or 1) > 1:
        conversion.findings.append(
            f"DeepSpeed cannot start {nodes} nodes without a hostfile, and "
            f"{f'{path} was not found' if path else 'the script names none'}. raymega needs none: Ray knows its nodes."
        )
    if workers is None:
        conversion.assume("cluster.workers", "auto", "the script does not determine the number of ranks")
    else:
        conversion.map(
            f"{' '.join(launch.launchers) or 'python'}: {workers} ranks", {"cluster.workers": workers}, launch.line
        )
    return workers


def _hostfile(launch_file: LaunchFile) -> str | None:
    """The option is often added only if the file exists, so it is looked for among the undecided words too."""
    text = " ".join(word.text for command in launch_file.script.commands for word in command.words)
    found = re.search(r"--hostfile[= ]([^\s)]+)", text)
    option = launch_file.launch.option("hostfile") if launch_file.launch else None
    if option:
        return option.text
    return found[1] if found else None


def _count(launch: LaunchCommand, name: str) -> int | None:
    word = launch.option(name, "deepspeed")
    return int(word.text) if word and re.fullmatch(r"[1-9]\d{0,6}", word.text) else None


def _slots(text: str, path: str) -> list[int]:
    slots = []
    for number, line in enumerate(text.split("\n"), 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        found = re.fullmatch(r"\S+\s+slots=([1-9]\d{0,5})", entry)
        if not found:
            raise UserError(f"hostfile {path}, line {number}: write a host and its devices, such as `node1 slots=8`")
        slots.append(int(found[1]))
    return slots


def _review_hosts(
    launch_file: LaunchFile, conversion: Conversion, text: str, slots: list[int], nodes: int | None
) -> None:
    if len(slots) < (nodes or 1):
        conversion.findings.append(f"The script needs {nodes or 1} nodes, and its hostfile lists {len(slots)}.")
    if re.search(r"head -n ?1\b", launch_file.text) and "slots" not in text.partition("\n")[0].partition("#")[0]:
        conversion.findings.append(
            "The script takes its master's address from line 1 of the hostfile, which names no host."
        )
