"""An H100 that is not there: CUDA tensors with shapes, types and devices, but no values.

Mixing devices, a wrong shape or type, and a missing CUDA operator all raise as on a GPU. Numerics and races between
streams are not seen. The pretence cannot be undone, so it belongs in a process of its own:

    from tests import fake_cuda

    fake_cuda.install()  # before torch is imported
    with fake_cuda.tensors():
        torch.ones(2, device="cuda")
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("backend.cpp")
_BUILD = Path(__file__).resolve().parents[2] / "build" / "fake_cuda"
_COMPILER = os.environ.get("CXX", "c++")


def why_unavailable():
    """Return what this machine lacks, or None."""
    if sys.platform != "linux":
        return "the fake CUDA backend is built only on Linux"
    if shutil.which(_COMPILER) is None:
        return f"the fake CUDA backend needs a C++ compiler, and there is no {_COMPILER}"
    return None


def install():
    if "torch" in sys.modules:
        raise RuntimeError("fake_cuda.install() must come before the first import of torch")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU stays out of it
    backend = ctypes.CDLL(str(_library()))
    backend.register_hooks()
    from tests.fake_cuda import stubs  # imports torch

    backend.register_guard()
    stubs.install()


def tensors():
    """Return a context in which every new tensor is fake. Each value that the host reads from one is 1."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def _library():
    """Build the backend, once for each version of it and of torch."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    identity = f"{torch_folder} {importlib.metadata.version('torch')} {_SOURCE.read_text()}"
    library = _BUILD / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _BUILD.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include"]
        linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([_COMPILER, *compiling, _SOURCE, *linking, "-o", partial], check=True)
        partial.replace(library)
    return library
