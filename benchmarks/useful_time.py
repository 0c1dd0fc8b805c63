"""The share of its undisturbed throughput that a trainer keeps while one of its two ranks is killed again and again.

python benchmarks/useful_time.py [raymega] [ray-train] [torchft]

The job is that of elastic.py; the peers train transformers' GPT-2 of that size. Stock Ray Train saves at every step.
torchft's replicas are forked with their imports done, and its lighthouse waits 1 s for a heartbeat, not 5. It counts
as useful the steps that it makes with half of the batch. torchft is not among raymega's dependencies.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.elastic import BATCH, HEADS, LAYERS, SEQ_LEN, WIDTH, training
from raymega.launch.ray.local_cluster import local_cluster
from tests.processes import wait_until

CALM_SECONDS = 20
SERIES = ((60, 3), (15, 6))  # the seconds between faults, and their number
PEER_SAMPLES = BATCH // 3  # on each rank, since their steps are slower


@contextmanager
def raymega(scratch):
    """Like the others, yield a way to kill a rank, and a way to list when the furthest step grew, with its samples."""
    with training(scratch) as run:
        yield run.kill_rank, lambda: records_of(run.steps[:])


def records_of(steps):
    furthest = []
    for step in steps:
        if not furthest or step["samples"] > furthest[-1][1]:
            furthest.append((step["time"], step["samples"]))
    return furthest


class PeerLog:
    def __init__(self, scratch):
        self.folder = Path(scratch)
        (self.folder / "steps").touch()

    def started(self, rank):
        (self.folder / f"pid-{rank}").write_text(str(os.getpid()))

    def trained(self, step, rank):
        with (self.folder / "steps").open("a") as file:
            print(time.time(), step, rank, file=file)

    def kill(self, rank):
        with suppress(ProcessLookupError):  # it has not come back yet
            os.kill(int((self.folder / f"pid-{rank}").read_text()), signal.SIGKILL)

    def progress(self):
        ends, done = {}, set()
        for when, step, rank in map(str.split, (self.folder / "steps").read_text().splitlines()):
            if (step, rank) not in done:
                done.add((step, rank))
                ends[step] = (float(when), len(done) * PEER_SAMPLES)
        return sorted(ends.values())


def peer_model():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    config = GPT2Config(
        vocab_size=331, n_positions=SEQ_LEN, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, use_cache=False
    )
    model = GPT2LMHeadModel(config)
    return model, torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(331, (PEER_SAMPLES, SEQ_LEN))


def ray_train_loop(config):
    import ray.train.torch
    import torch

    log, rank = PeerLog(config["scratch"]), ray.train.get_context().get_world_rank()
    log.started(rank)
    model, optimizer, ids = peer_model()
    step = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, step = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = ray.train.torch.prepare_model(model)
    while not (log.folder / "stop").exists():
        optimizer.zero_grad()
        parallel(ids, labels=ids).loss.backward()
        optimizer.step()
        step += 1
        log.trained(step, rank)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                torch.save((model.state_dict(), optimizer.state_dict(), step), f"{folder}/state.pt")
            ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(folder) if rank == 0 else None)


@contextmanager
def ray_train(scratch):
    log = PeerLog(scratch)
    with local_cluster() as cluster:
        from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        for _ in range(2):
            cluster.add_node(1)
        run_config = RunConfig(
            storage_path=f"{scratch}/stock",
            failure_config=FailureConfig(max_failures=-1),
            checkpoint_config=CheckpointConfig(num_to_keep=2),
        )
        trainer = TorchTrainer(
            ray_train_loop,
            train_loop_config={"scratch": scratch},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=run_config,
        )
        threading.Thread(target=trainer.fit, daemon=True).start()
        wait_until(lambda: len(log.progress()) > 5, 300)
        yield log.kill, log.progress
        (log.folder / "stop").touch()


def torchft_replica(scratch, rank, lighthouse):
    import torch.distributed as dist
    import torchft
    from torch.nn.utils import parameters_to_vector, vector_to_parameters

    log = PeerLog(scratch)
    log.started(rank)
    model, optimizer, ids = peer_model()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state):
        model.load_state_dict(state["weights"])
        optimizer.load_state_dict(state["moments"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"weights": model.state_dict(), "moments": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica-{rank}",
        hostname="127.0.0.1",
    )
    managed = torchft.Optimizer(manager, optimizer)
    while True:
        managed.zero_grad()
        model(ids, labels=ids).loss.backward()
        # Not through torchft's DistributedDataParallel, which in 0.2.0 fails an assertion when a peer dies.
        grads = [param.grad for param in model.parameters()]
        flat = parameters_to_vector(grads)
        manager.allreduce(flat).wait()
        vector_to_parameters(flat, grads)
        counts, before = manager.is_participating(), manager.current_step()
        managed.step()
        if counts and manager.current_step() > before:
            log.trained(manager.current_step(), rank)


@contextmanager
def torchft(scratch):
    from torchft.coordination import LighthouseServer

    log = PeerLog(scratch)
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, heartbeat_timeout_ms=1000)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchft", "torch._dynamo", "transformers.models.gpt2.modeling_gpt2"])
    replicas = {}

    def restart(rank):
        if rank in replicas:
            replicas[rank].kill()
        replicas[rank] = context.Process(target=torchft_replica, args=(scratch, rank, address), daemon=True)
        replicas[rank].start()

    restart(0)
    restart(1)
    wait_until(lambda: len(log.progress()) > 8, 300)
    yield restart, log.progress
    for replica in replicas.values():
        replica.kill()
    lighthouse.shutdown()


def measure(kill, progress):
    rng = random.Random(0)

    def next_step():
        count = len(progress())
        while len(progress()) <= count + 1:  # the last may be only half reported
            time.sleep(0.25)
        return progress()[count]

    def rate(period, faults):
        """Return the samples a second. Each fault falls at a random moment in the first tenth of its period."""
        began, before = next_step()
        for number in range(faults):
            time.sleep(max(0.0, began + 2 + (number + rng.uniform(0, 0.1)) * period - time.time()))
            kill(number % 2)
        time.sleep(max(0.0, began + max(1, faults) * period - time.time()))
        ended, after = next_step()
        return (after - before) / (ended - began)

    calm = [rate(CALM_SECONDS, 0)]
    disturbed = []
    for period, faults in SERIES:
        disturbed.append(rate(period, faults))
        calm.append(rate(CALM_SECONDS, 0))
    usual = sum(calm) / len(calm)
    shares = [
        f"{each / usual:.1%} with a fault every {period} s" for each, (period, _) in zip(disturbed, SERIES, strict=True)
    ]
    return f"{', '.join(shares)}; undisturbed, {', '.join(f'{each:.1f}' for each in calm)} samples a second"


if __name__ == "__main__":
    trainers = {"raymega": raymega, "ray-train": ray_train, "torchft": torchft}
    for name in sys.argv[1:] or trainers:
        with tempfile.TemporaryDirectory() as folder, trainers[name](folder) as (kill, progress):
            print(f"{name}: {measure(kill, progress)}", flush=True)
