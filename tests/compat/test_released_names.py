"""What a released program could use beyond public.json: modules, and the attributes of what a head is handed."""

import pkgutil

import pytest

from raymega.engine.engine import Engine
from raymega.model.inputs import to_inputs
from raymega.parallel.mesh import Mesh
from tests.tiny import tiny_job

RELEASED = {
    "head": "tensor kernels tied specs declare",
    "group": "rank size handle splits_rows part gather scatter_sum sum max",
    "kernels": "device dtype fused_attention hashed_dropout compiled row_multiple gpu_chunks tensor rounded",
    "words": "weight tensor first num_real locate",
    "rows": "offsets positions documents grid keys noise longest",
    "job": "config task model data steps",
}


@pytest.mark.parametrize("owner", RELEASED)
def test_the_released_attributes_are_there(corpus, owner):
    engine = Engine(tiny_job(corpus, "gpt"), Mesh())
    (batch,) = engine.splitter.load(engine.job.data.train, range(2))
    objects = {
        "head": engine.model.head,
        "group": engine.mesh.tp_group,
        "kernels": engine.kernels,
        "words": engine.model.embeddings.words,
        "rows": to_inputs(batch, engine.kernels, None).rows,
        "job": engine.job,
    }
    assert [name for name in RELEASED[owner].split() if not hasattr(objects[owner], name)] == []


@pytest.mark.parametrize(
    "name",
    [
        "raymega.cli.exits:exit_status",
        "raymega.errors:UserError",
        "raymega.orchestration.local_autoscaler:autoscaling_cluster",
    ],
)
def test_what_the_released_local_cluster_script_imports_is_there(name):
    assert callable(pkgutil.resolve_name(name))
