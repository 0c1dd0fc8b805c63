"""SQuAD scripts and their presets."""

import pytest

from raymega.errors import UserError
from raymega.importers import squad
from tests.importers.conversions import config_of, convert, found, settings

SCRIPT = """\
gpus=${1:-2}
[ "${2:-fp16}" = fp16 ] && half=--fp16 || half=
torchrun --nproc_per_node=$gpus run_squad.py --do_train --train_file $DATA/train.json --config_file /gone/shape.json \\
  --train_batch_size 8 --gradient_accumulation_steps 2 --num_train_epochs 1.5 --doc_stride=64 $half --novelty 3
"""
PRESETS = """\
small_4gpu_fp32() { squad_dir=/qa; echo bert.pt 2 6 1e-5 fp16 4 7 $squad_dir vocab.txt out; }
newer() { echo bert.pt 2 6 1e-5 0.2 tf32 1 7 /qa vocab.txt out train; }
short() { echo bert.pt 2; }
"""


def test_a_script(tmp_path):
    (tmp_path / "shape.json").write_text('{"num_hidden_layers": 3}')
    conversion = convert(squad, tmp_path / "job.sh", SCRIPT)
    config = config_of(conversion)
    assert (config.train.global_batch, config.layout.micro_batch, config.task.stride) == (16, 4, 64)
    assert (config.model.num_layers, config.optim.bias_correction, config.data.split) == (3, False, "100,0,0")
    assert found(conversion, "1 whole epochs") and settings(conversion, "not understood") == "--novelty 3"


def test_its_arguments(tmp_path):
    config = config_of(convert(squad, tmp_path / "job.sh", SCRIPT, variables={"1": "4", "2": "fp32"}))
    assert (config.train.global_batch, config.optim.kind, config.model.num_layers) == (32, "bertadam", 24)
    with pytest.raises(UserError, match=r"line 3.*number of GPUs"):
        convert(squad, tmp_path / "job.sh", SCRIPT.replace("${1:-2}", "$(count_gpus)"))


def test_a_preset_with_hyphens(tmp_path):
    text = PRESETS.splitlines()[0].replace("small_", "a100-80g_")
    assert convert(squad, tmp_path / "presets.sh", text, preset="a100-80g_4gpu_fp32").values["cluster.workers"] == 4


def test_presets_in_both_orders(tmp_path):
    conversion = convert(squad, tmp_path / "presets.sh", PRESETS, preset="small_4gpu_fp32")
    config = config_of(conversion)
    assert (config.train.global_batch, config.train.seed, config.data.eval_paths) == (24, 7, ("/qa/dev-v1.1.json",))
    assert found(conversion, "runs in fp16, not fp32") and found(conversion, "fifth argument")
    config = config_of(convert(squad, tmp_path / "presets.sh", preset="newer"))
    assert (config.optim.warmup_fraction, config.train.precision, config.data.eval_paths) == (0.2, "tf32", None)


@pytest.mark.parametrize(
    ("preset", "message"),
    [(None, "--preset: small_4gpu_fp32, newer"), ("huge", "no preset huge"), ("short", "line 3: short prints 2")],
)
def test_a_wrong_preset(tmp_path, preset, message):
    with pytest.raises(UserError, match=message):
        convert(squad, tmp_path / "presets.sh", PRESETS, preset=preset)
