"""The NeMo, DeepSpeed and SQuAD reference jobs import as the files in experiments/ have them."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from raymega.config.architecture import fill_model
from raymega.config.decode import encode, flatten
from raymega.importers import deepspeed, nemo, squad
from tests.importers.conversions import config_of, convert, found, settings
from tests.shared import shared_path

PATHS = ("data.paths", "data.eval_paths", "data.tokenizer", "data.lowercase", "model.init_from", "run.dir")
PRESETS = [f"dgx{name}" for name in ("a100_8gpu_fp16", "a100_8gpu_tf32", "2_16gpu_fp16", "2_16gpu_fp32")]
PRESETS += ["dgx1_8gpu_fp16", "dgx1_8gpu_fp32"]


def job(dialect, prefix, **options):
    conversion = convert(dialect, next(shared_path("jobs").glob(f"{prefix}_*")), **options)
    assert not settings(conversion, "unsupported") and not settings(conversion, "not understood")
    return conversion


def experiment(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "experiments" / name))


def meaning(config):
    values = flatten(encode(replace(config, model=fill_model(config))))
    return {key: value for key, value in values.items() if key not in PATHS}


def test_bert_with_lans():
    conversion = job(deepspeed, "002")
    assert meaning(config_of(conversion)) == meaning(experiment("bert_lans.py")["CONFIG"])
    assert all(
        found(conversion, words) for words in ("is not the model", "without a hostfile", "flat slice", "fails to load")
    )


def test_ul2():
    conversion = job(nemo, "003")
    assert meaning(config_of(conversion)) == meaning(experiment("ul2.py")["CONFIG"])
    assert all(
        found(conversion, words) for words in ("num_layers=36", "96 GPUs", "last 30,000 steps", "unless the token")
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_squad(preset):
    conversion = job(squad, "004", preset=preset)
    assert meaning(config_of(conversion)) == meaning(experiment("squad.py")["PRESETS"][preset])
    assert found(conversion, "runs in fp16, not fp32") == (preset == "dgx2_16gpu_fp32")
