"""BERT-large fine-tuned on SQuAD for two epochs, as NVIDIA's six DGX presets do it.

    python experiments/squad.py --preset dgx1_8gpu_fp32 data.paths=train-v1.1.json data.eval_paths=dev-v1.1.json

To start from NVIDIA's weights, add model.init_from=bert_uncased.pt data.tokenizer=vocab.txt.
"""

from dataclasses import replace

from raymega import run_experiment
from raymega.config.schema import (
    ClusterConfig,
    Config,
    DataConfig,
    LayoutConfig,
    LossScaleConfig,
    ModelConfig,
    OptimConfig,
    Precision,
    RunConfig,
    SquadTask,
    TrainConfig,
)

_SCHEDULE = OptimConfig(lr=3e-5, schedule="linear", warmup_fraction=0.1)
BERT_ADAM = replace(_SCHEDULE, kind="bertadam", eps=1e-6)
FUSED_ADAM = replace(
    _SCHEDULE, bias_correction=False, step_offset=1, loss_scale=LossScaleConfig(window=2000, hysteresis=1)
)


def preset(gpus: int, batch_per_gpu: int, precision: Precision) -> Config:
    return Config(
        task=SquadTask(),
        model=ModelConfig(
            init_from="google-bert/bert-large-uncased", num_layers=24, hidden_size=1024, num_heads=16, max_positions=512
        ),
        data=DataConfig(seq_len=384),
        optim=FUSED_ADAM if precision == "fp16" else BERT_ADAM,
        train=TrainConfig(epochs=2.0, global_batch=gpus * batch_per_gpu, precision=precision, seed=1),
        layout=LayoutConfig(micro_batch=batch_per_gpu),
        cluster=ClusterConfig(workers=gpus),
        run=RunConfig(dir="runs/squad", checkpoint_every=500, eval_every=0, best_metric="f1", log_every=50),
    )


PRESETS = {
    "dgxa100_8gpu_fp16": preset(8, 32, "fp16"),
    "dgxa100_8gpu_tf32": preset(8, 16, "tf32"),
    "dgx2_16gpu_fp16": preset(16, 16, "fp16"),
    "dgx2_16gpu_fp32": preset(16, 8, "fp16"),  # NVIDIA's preset of this name runs in fp16 too
    "dgx1_8gpu_fp16": preset(8, 10, "fp16"),
    "dgx1_8gpu_fp32": preset(8, 4, "fp32"),
}
CONFIG = PRESETS["dgxa100_8gpu_fp16"]

if __name__ == "__main__":
    run_experiment(CONFIG, PRESETS)
