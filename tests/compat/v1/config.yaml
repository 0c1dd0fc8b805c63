version: 1
task: {kind: bert}
model: {num_layers: 1, hidden_size: 4, num_heads: 2, ffn_size: 4}
data: {paths: [shard], seq_len: 16, split: "3,1"}
optim: {lr: 1.0e-2, warmup_steps: 1}
train: {steps: 6, global_batch: 3, precision: fp64}
run: {dir: run, stop_at_step: 3, eval_every: 3, mlflow: false}
