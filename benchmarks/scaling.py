"""What a second data-parallel rank gives. The cases take turns step by step, since a host drifts between runs.

torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 benchmarks/scaling.py [ROUNDS]
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from workloads import workload

from raymega.engine.engine import Engine
from raymega.engine.process import tune_process
from raymega.job.job import plan_job
from raymega.parallel.mesh import Mesh


def make_step(replicas):
    job = plan_job(*workload("gpt", {"train.global_batch": 4 * replicas}))
    tune_process(job, cpu := torch.device("cpu"))
    engine = Engine(job, Mesh() if replicas == 1 else Mesh.build(cpu, job.config.layout))
    engine.initialise()
    batches = engine.splitter.load(job.data.train, range(4 * replicas))
    return lambda: engine.update(1e-4, 1, engine.forward_backward(batches).grad_norm)


def seconds(step):
    dist.barrier()
    began = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - began


torch.set_num_threads(1)
dist.init_process_group("gloo")
alone, together, first = make_step(1), make_step(2), dist.get_rank() == 0
cases = {"one rank": alone if first else lambda: None, "two that do not talk": alone, "two replicas": together}
alone(), together()
rounds = [{name: seconds(step) for name, step in cases.items()} for _ in range(int([*sys.argv, 6][1]))]
for name in cases if first else ():
    shares = [each["one rank"] / each[name] for each in rounds]
    step = statistics.median(each[name] for each in rounds)
    print(f"{name}: {step:.2f} s; {statistics.median(shares):.0%} scaling ({min(shares):.0%} to {max(shares):.0%})")
