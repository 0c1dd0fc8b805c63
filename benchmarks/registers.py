"""Compile Triton's attention for GPUs that are not here, and print what each program needs.

    python benchmarks/registers.py [--targets 80 90] [--heads 64 128 256] [--dtype bfloat16] [--models bert gpt ...]

The programs get the arguments that training gives them, and a stand-in driver names the target. The exit status is 1
if an inner loop has no tensor-core instruction, or if a program spills at a head size of up to 128 in half precision.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it as it is imported
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import triton
from triton.backends.compiler import GPUTarget

from raymega.model.kernels import triton_attention
from raymega.model.kernels.choice import Kernels
from raymega.model.kernels.compare import AttentionCase

BASE = AttentionCase((512, 300), 16, 16, 64, 0.125, rate=0.1)
MODELS = {
    "no dropout": replace(BASE, rate=0.0),
    "bert": BASE,  # cross-attention runs the same programs
    "gpt": replace(BASE, causal=True),
    "grouped": replace(BASE, causal=True, num_kv_heads=4),
    "documents": replace(BASE, causal=True, documents=[0, 1] * 406),
    "grouped window": replace(BASE, causal=True, num_kv_heads=4, window=256),
    "t5 encoder": replace(BASE, scale=1.0, bias=True),
    "t5 decoder": replace(BASE, scale=1.0, bias=True, causal=True),
}


@dataclass(frozen=True)
class Driver:
    """All that Triton asks of a driver before it compiles."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps a compiler for each device

    def get_current_stream(self, device):
        return 0


def compile_programs(case, dtype, capability):
    """Return each compiled program of a forward and a backward, with its tile."""
    run, compiled = triton.JITFunction.run, []

    def compile_only(program, *args, warmup, **kwargs):
        compiled.append((run(program, *args, warmup=True, **kwargs), f"{kwargs['QUERIES']} x {kwargs['KEYS']}"))

    pattern = case.pattern(Kernels(torch.device("cpu"), dtype, "triton", hashed_dropout=True, row_multiple=64))
    heads = [case.num_heads, case.num_kv_heads, case.num_kv_heads]
    joined = torch.zeros(len(pattern.queries.positions), sum(heads), case.head_size, dtype=dtype, requires_grad=True)
    bias = torch.zeros(case.num_heads, 2 * max(case.lengths) - 1) if case.bias else None
    triton.runtime.driver.set_active(Driver(capability))
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(triton_attention, "_capability", lambda device: divmod(capability, 10)),
    ):
        triton_attention.triton_attention(*joined.split(heads, 1), bias, pattern).sum().backward()
    return compiled


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled: int  # bytes of a thread's stack
    loops: list[tuple[int, int]]  # the instructions of each inner loop, and how many of them use the tensor cores


def usage_of(program):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(program.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    loops = []
    for address, text in code.items():
        jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        if jump and int(jump[1], 16) < address:
            body = [each for place, each in code.items() if int(jump[1], 16) <= place <= address]
            loops.append((len(body), sum("MMA" in each for each in body)))
    return Usage(int(registers), int(stack), loops)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--heads", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    dtype, sound = getattr(torch, args.dtype), True
    print(f"Triton {triton.__version__}, {args.dtype}\n")
    print("| Target | Head | Model | Program | Tile | Warps | Registers | Spilled, B | Shared, KiB | Loops (MMA) |")
    print("|---" * 10 + "|")
    for capability in args.targets:
        for size in args.heads:
            for name in args.models:
                for program, tile in compile_programs(replace(MODELS[name], head_size=size), dtype, capability):
                    usage, shared = usage_of(program), f"{program.metadata.shared / 1024:.0f}"
                    loops = ", ".join(f"{length} ({products})" for length, products in usage.loops)
                    cells = [f"sm_{capability}", size, name, program.name, tile, program.metadata.num_warps]
                    print("|", " | ".join(map(str, [*cells, usage.registers, usage.spilled, shared, loops])), "|")
                    sys.stdout.flush()
                    sound &= bool(usage.loops) and all(products for _, products in usage.loops)
                    sound &= usage.spilled == 0 or size > 128 or dtype.itemsize > 2
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
