"""What surrounds Megatron's own flags: launchers, profilers and the environment."""

import re

from raymega.importers.conversion import Conversion
from raymega.importers.launch_command import LaunchCommand
from raymega.importers.shell import Script

_SIZES = ("nproc_per_node", "nnodes", "num_gpus", "num_nodes", "include", "np", "num_processes")
_SLURM_SIZES = ("nodes", "ntasks", "ntasks_per_node")
_ENVIRONMENT = re.compile(r"(CUDA|NCCL|NVTE|OMP|TORCH|PYTORCH|UCX|GLOO)_\w+")


def map_ranks(conversion: Conversion, launch: LaunchCommand) -> None:
    ranks = launch.world_size
    own = {"torchrun", "deepspeed", "mpirun", "accelerate"} & set(launch.launchers)
    for option in launch.options:
        label = f"{option.launcher} {option.name}" + (f"={option.value.text}" if option.value else "")
        if option.launcher in ("nsys", "dlprof", "ncu"):
            conversion.note("not needed", label, "it is the profiler's", option.line)
        elif option.name not in (_SIZES if own else _SLURM_SIZES):
            conversion.note("not needed", label, "raymega starts and places its own workers", option.line)
        elif ranks:
            conversion.map(label, {"cluster.workers": ranks}, option.line)
        else:
            why = option.value.unknown if option.value else None
            conversion.note("unknown", label, why or "it does not settle the number of ranks", option.line)
    if "cluster.workers" not in conversion.values:
        why = "the command starts so many" if ranks else "the number of ranks is not known, so every GPU is used"
        conversion.assume("cluster.workers", ranks or "auto", why)
    if "torchrun" in own and launch.line and not launch.option("nproc_per_node"):
        conversion.findings.append(
            "The launcher is given no --nproc_per_node, so it starts one process, on one GPU a node."
        )
    if seconds := launch.option("duration", "nsys"):
        conversion.findings.append(f"This is a profiling run: nsys captures only its first {seconds.text} seconds.")


def account_for_script(conversion: Conversion, script: Script, launch: LaunchCommand) -> None:
    account_for_environment(conversion, {name: word.text for name, word in script.variables.items()})
    stated = script.variables.get("WORLD_SIZE")
    ranks = launch.world_size
    if stated and ranks and stated.text.isdigit() and stated.text != str(ranks):
        conversion.findings.append(
            f"WORLD_SIZE={stated.text} is only a shell variable: the launcher starts {ranks} ranks."
        )
    elif stated:
        conversion.note("not needed", f"WORLD_SIZE={stated.text}", "the launcher's options give the number of ranks")
    nodes = script.variables.get("SLURM_NNODES")
    used = launch.option("nnodes")
    if nodes and used and used.text.isdigit() and nodes.text != used.text:
        conversion.findings.append(f"Slurm is asked for {nodes.text} nodes, but the launcher waits for {used.text}.")


def account_for_environment(conversion: Conversion, variables: dict[str, str]) -> None:
    for name, text in variables.items():
        if _ENVIRONMENT.fullmatch(name):
            conversion.note(
                "not needed", f"{name}={text}", "it tunes a library; to keep it, set it where the workers run"
            )
