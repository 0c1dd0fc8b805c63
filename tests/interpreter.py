"""Triton's interpreter, which runs its kernels on a CPU."""

import importlib.util
import os

import pytest

interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None,
    reason="needs Triton, and TRITON_INTERPRET=1, which the suite sets where there is no GPU",
)
