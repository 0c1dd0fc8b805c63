"""Settings that keep the whole suite on this machine, and the Ray that its tests share."""

import os
import shutil

import pytest

from raymega.orchestration.private import PRIVACY_SETTINGS
from raymega.orchestration.session import ray_session
from tests.processes import SUITE_SETTINGS
from tests.tiny import write_corpus

os.environ.update(PRIVACY_SETTINGS | SUITE_SETTINGS)
# Triton reads this as it is imported, which torch's compiler does. With a GPU, tests/gpu runs the kernels for real.
if shutil.which("nvidia-smi") is None and os.environ.get("RAYMEGA_TEST_DEVICE") != "cuda":
    os.environ.setdefault("TRITON_INTERPRET", "1")
# A developer's own cluster or tracking server must never see a test.
for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "MLFLOW_TRACKING_URI", "RAYMEGA_RUNS"):
    os.environ.pop(name, None)


@pytest.fixture(scope="module")
def ray_cluster():
    """One embedded Ray for tests that run in this process. Subprocesses do not see it, and start their own."""
    with ray_session(min_cpus=8) as session:
        yield session


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))
