"""The interpreter takes much that the compiler refuses, so the programs are also compiled for a GPU."""

import subprocess
import sys

import pytest

from tests.processes import REPOSITORY


@pytest.mark.slow
def test_the_programs_compile_for_an_h100_with_tensor_cores_and_no_spills():
    pytest.importorskip("triton")
    command = [sys.executable, "benchmarks/registers.py", "--targets", "90", "--heads", "64", "--models", "t5 decoder"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| sm_90 | 64 | t5 decoder |") == 3
