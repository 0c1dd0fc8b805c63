"""Access to the reference files that may lie beside the checkout."""

import json
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_path(relative):
    """Return a path under ../shared, or skip the calling test."""
    if not SHARED.is_dir():
        pytest.skip(f"needs ../shared/{relative}, which is not part of the repository")
    return SHARED / relative


def golden(name):
    return json.loads(shared_path(f"golden/{name}").read_text())
