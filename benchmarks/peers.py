"""One timed peer. It builds on the transformers peer's script, and prints one JSON line.

    python benchmarks/peers.py SCRIPT WORKLOAD KIND STEPS THREADS DEVICE

KIND is stock or tuned; or, under torchrun with the gpt workload, ddp, deepspeed or megatron.
"""

import contextlib
import importlib.util
import json
import os
import resource
import statistics
import sys

import torch
import torch.distributed as dist


def load(script, workload, device):
    spec = importlib.util.spec_from_file_location("peer", script)
    spec.loader.exec_module(peer := importlib.util.module_from_spec(spec))
    if workload == "bert-base":
        peer.HIDDEN, peer.HEADS, peer.FFN, peer.LAYERS["bert"] = 768, 12, 3072, 12
    model, batch = peer.make_model, peer.make_batch
    peer.make_model = lambda *args: model(*args).to(device)
    peer.make_batch = lambda *args, **kwargs: {k: v.to(device) for k, v in batch(*args, **kwargs).items()}
    return peer


def ddp(peer):
    model = peer.make_model
    peer.make_model = lambda *args: torch.nn.parallel.DistributedDataParallel(
        model(*args), gradient_as_bucket_view=True
    )
    return peer.make_step("gpt")


def deepspeed(peer):
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if dist.get_backend() == "nccl" else "cpu")
    import deepspeed

    model, batch = peer.make_model("gpt").train(), peer.make_batch("gpt")
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}, "gradient_clipping": 1.0}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    deepspeed.init_distributed(dist.get_backend())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step():
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        return loss.item()

    return step


def megatron(peer):
    """megatron-core's GPT at tensor size 2. On a CPU it needs two of its CUDA calls replaced."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    if dist.get_backend() == "gloo":
        torch.cuda.current_device = lambda: "cpu"
        tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    parallel_state.initialize_model_parallel(2, 1)
    shape = {"num_layers": peer.LAYERS["gpt"], "hidden_size": peer.HIDDEN, "num_attention_heads": peer.HEADS}
    config = TransformerConfig(**shape, tensor_model_parallel_size=2, use_cpu_initialization=True)
    ids = peer.make_batch("gpt")["input_ids"]
    model = GPTModel(config, get_gpt_layer_local_spec(), 50432, 512, share_embeddings_and_output_weights=True)
    optimizer = torch.optim.AdamW(model.to(ids.device).parameters(), lr=1e-4, fused=True)
    positions = torch.arange(512, device=ids.device).expand_as(ids)
    future = torch.ones(1, 1, 512, 512, dtype=torch.bool, device=ids.device).triu(1)

    def step():
        (loss := model(ids, positions, future, labels=ids).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main(script, workload, kind, steps, threads, device):
    torch.set_num_threads(int(threads))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    peer, family = load(script, workload, device), workload.removesuffix("-base")
    if kind in ("stock", "tuned"):
        step = peer.make_step(family, tuned=kind == "tuned")
    else:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        step = {"ddp": ddp, "deepspeed": deepspeed, "megatron": megatron}[kind](peer)
    step()
    seconds = statistics.median(peer.timed(step)[0] for _ in range(int(steps)))
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resource.getrusage(0).ru_maxrss << 10
    tokens = peer.useful_work(family)[0] * (2 if kind in ("ddp", "deepspeed") else 1)
    if os.environ.get("RANK", "0") == "0":
        print("\n" + json.dumps({"seconds": seconds, "tokens": tokens, "mib": peak >> 20}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
