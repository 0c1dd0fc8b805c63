"""Find a learning rate, warm-up and batch size for a small GPT.

python experiments/sweep_lr.py data.paths=corpus/mine
raymega train runs/sweep-lr/best.yaml
"""

from raymega import run_experiment
from raymega.config.schema import Config, DataConfig, GptTask, ModelConfig, RunConfig, SweepConfig, TrainConfig

CONFIG = Config(
    task=GptTask(),
    model=ModelConfig(num_layers=2, hidden_size=64, num_heads=2),
    data=DataConfig(seq_len=64),
    train=TrainConfig(steps=240, global_batch=8),  # every trial sees this many samples, whatever its own batch
    run=RunConfig(dir="runs/sweep-lr", eval_every=0, checkpoint_every=50, keep_last=1),
    sweep=SweepConfig(
        trials=8,
        space={
            "optim.lr": {"loguniform": [3e-4, 3e-2]},
            "optim.warmup_steps": {"choice": [5, 15, 30]},
            "train.global_batch": {"choice": [8, 16]},
        },
    ),
)

if __name__ == "__main__":
    run_experiment(CONFIG)
