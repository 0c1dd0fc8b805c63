"""How many ranks the `deepspeed` launcher starts, with or without a hostfile."""

import re

from raymega.errors import UserError
from raymega.importers.draft import Draft
from raymega.importers.launch import Launch
from raymega.importers.source import Source


def map_workers(source: Source, launch: Launch, draft: Draft) -> int | None:
    workers, path = launch.world_size, _hostfile(source)
    text = source.side_text(path) if path else None
    nodes, gpus = _count(launch, "num_nodes"), _count(launch, "num_gpus")
    if path and text is not None:
        slots = _slots(text, path)
        _review_hosts(source, draft, text, slots, nodes)
        if not launch.option("include") and not launch.option("exclude"):
            workers = workers or sum(gpus or each for each in slots[:nodes])
        draft.note("mapped", f"hostfile {path}", f"{len(slots)} hosts with {sum(slots)} slots; Ray finds its own")
    elif "deepspeed" in launch.launchers and (nodes or 1) > 1:
        draft.findings.append(
            f"DeepSpeed cannot start {nodes} nodes without a hostfile, and "
            f"{f'{path} was not found' if path else 'the script names none'}. raymega needs none: Ray knows its nodes."
        )
    if workers is None:
        draft.assume("cluster.workers", "auto", "the script does not determine the number of ranks")
    else:
        draft.map(
            f"{' '.join(launch.launchers) or 'python'}: {workers} ranks", {"cluster.workers": workers}, launch.line
        )
    return workers


def _hostfile(source: Source) -> str | None:
    """The option is often added only if the file exists, so it is looked for among the undecided words too."""
    text = " ".join(word.text for command in source.script.commands for word in command.words)
    found = re.search(r"--hostfile[= ]([^\s)]+)", text)
    option = source.launch.option("hostfile") if source.launch else None
    return option.text if option else found[1] if found else None


def _count(launch: Launch, name: str) -> int | None:
    word = launch.option(name, "deepspeed")
    return int(word.text) if word and re.fullmatch(r"[1-9]\d{0,6}", word.text) else None


def _slots(text: str, path: str) -> list[int]:
    slots = []
    for number, line in enumerate(text.split("\n"), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (found := re.fullmatch(r"\S+\s+slots=([1-9]\d{0,5})", entry)):
            raise UserError(f"hostfile {path}, line {number}: write a host and its devices, such as `node1 slots=8`")
        slots.append(int(found[1]))
    return slots


def _review_hosts(source: Source, draft: Draft, text: str, slots: list[int], nodes: int | None) -> None:
    if len(slots) < (nodes or 1):
        draft.findings.append(f"The script needs {nodes or 1} nodes, and its hostfile lists {len(slots)}.")
    if re.search(r"head -n ?1\b", source.text) and "slots" not in text.partition("\n")[0].partition("#")[0]:
        draft.findings.append("The script takes its master's address from line 1 of the hostfile, which names no host.")
