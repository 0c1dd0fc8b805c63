"""What surrounds a step: batches, prepare, start-up, the cost of Ray and MLflow, and growth with the job.

python benchmarks/overheads.py TEXT.jsonl [batches prepare start overhead growth]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import tokenizers
from workloads import workload

import raymega
from raymega.data.batch import BatchSplitter
from raymega.job.job import plan_job
from raymega.prepare.options import PrepareOptions
from raymega.prepare.pipeline import prepare

COMMAND = [sys.executable, "-m", "raymega"]
TINY = {"model.num_layers": 1, "model.hidden_size": 32, "data.seq_len": 16, "train.global_batch": 2, "task.kind": "gpt"}


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def command(*words):
    return seconds(lambda: subprocess.run([*COMMAND, *map(str, words)], capture_output=True))


def steps_of(run):
    return [line for line in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()) if "loss" in line]


def job_on(folder, **settings):
    return plan_job(raymega.load_config({"data": {"paths": str(folder / "shard")}}, settings))


def batches(text, folder):
    for kind, length in [("bert", 128), ("ul2", 512), ("gpt", 512)]:
        data, share = job_on(folder, **{"task.kind": kind, "data.seq_len": length}).data.train, BatchSplitter(0, 1, 32)
        began = time.process_time()
        tokens = sum(b.num_tokens for n in range(200) for b in share.load(data, range(32 * n, 32 * n + 32)))
        print(f"{kind} batches: {tokens / (time.process_time() - began) / 1e6:.2f} million tokens/s on one core")


def prepare_rate(text, folder):
    big, copies = folder / "big.jsonl", -(-(10**8) // text.stat().st_size)
    big.write_bytes(text.read_bytes() * copies)
    texts = [json.loads(line)["text"] for line in text.open()]
    encode = tokenizers.Tokenizer.from_file(f"{folder}/shard.tokenizer/tokenizer.json").encode_batch_fast
    bare = seconds(lambda: [len(each.ids) for _ in range(copies) for each in encode(texts, add_special_tokens=False)])
    ours = command("prepare", big, "--out", folder / "big", "--tokenizer", folder / "shard.tokenizer")
    assert (folder / "big.idx").exists()
    print(f"prepare, {big.stat().st_size / 1e6:.0f} MB: {ours:.1f} s; the tokenizer {bare:.1f} s; {bare / ours:.0%}")


def start(text, folder):
    (job := folder / "job.yaml").write_text(json.dumps({"data": {"paths": str(folder / "shard")}}))
    began = time.time()
    command("train", job, "train.steps=1", "cluster.workers=2", "train.global_batch=2", f"run.dir={folder}/start")
    print(f"To the end of the first step on 2 workers: {steps_of(folder / 'start')[0]['time'] - began:.1f} s")
    print(f"--help: {command('--help'):.2f} s; a config error: {command('train', job, 'optim.lrr=1'):.2f} s")


def overhead(text, folder):
    """The host drifts more than the difference between two runs, so this measures within one."""
    config, task = workload(
        "bert", {"train.steps": 30, "run.dir": str(folder / "over"), "cluster.threads_per_worker": 1}
    )
    marks = {}

    def watch():
        for step in (15, 28):
            while not (folder / "over/metrics.jsonl").exists() or len(steps_of(folder / "over")) < step:
                time.sleep(0.5)
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            marks[step] = time.time(), {process.pid: sum(process.cpu_times()[:2]) for process in processes}

    threading.Thread(target=watch, daemon=True).start()
    raymega.train(config, task=task)
    steps = steps_of(folder / "over")[10:]
    whole = steps[-1]["time"] - steps[0]["time"]
    engine = sum(step["seconds"] - step["data_seconds"] for step in steps[1:])
    (began, before), (ended, after) = marks[15], marks[28]
    others = sum(sorted(used - before.get(pid, 0) for pid, used in after.items())[:-1]) / (ended - began)
    print(f"A step of {whole / len(steps[1:]):.2f} s: {1 - engine / whole:.2%} outside the engine")
    print(f"All other processes: {others:.0%} of one core")


def growth(text, folder):
    for layers in (2, 20):
        raymega.train(
            job_on(folder, **{"model.num_layers": layers}).config, {**LAYERS, "run.dir": f"{folder}/{layers}"}
        )
        steps = steps_of(folder / str(layers))[1:]
        step = statistics.median(line["seconds"] for line in steps)
        print(f"{layers} layers: {step:.3f} s a step, {steps[-1]['peak_memory_bytes'] >> 20} MiB")
    for name in [name for name in ("shard", "big") if (folder / f"{name}.idx").exists()]:
        config = raymega.load_config({"data": {"paths": str(folder / name)}}, TINY)
        took = seconds(lambda config=config: plan_job(config).data.train.samples(range(32)))
        print(f"Opening {(folder / f'{name}.bin').stat().st_size >> 20} MiB of shards and a first batch: {took:.2f} s")
    settings = {"train.steps": 10_000, "run.checkpoint_every": 1000, "run.eval_every": 0, "run.log_every": 10**6}
    raymega.train(
        job_on(folder, **TINY).config, settings | {"run.dir": f"{folder}/long", "cluster.threads_per_worker": 1}
    )
    steps = steps_of(folder / "long")
    thousands = [steps[end - 1000 : end] for end in range(1000, 10_001, 1000)]
    print("Each thousand steps, s:", *(f"{part[-1]['time'] - part[0]['time']:.1f}" for part in thousands))
    print("Peak memory by then, MiB:", *(part[-1]["peak_memory_bytes"] >> 20 for part in thousands))


LAYERS = {"train.steps": 5, "train.global_batch": 4, "run.mlflow": False, "run.eval_samples": 1}
PARTS = {"batches": batches, "prepare": prepare_rate, "start": start, "overhead": overhead, "growth": growth}

if __name__ == "__main__":
    source = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        options = {"train_tokenizer": "wordpiece", "vocab_size": 4000, "sentences": True}
        prepare(PrepareOptions(inputs=(str(source),), out=f"{scratch}/shard", **options))
        for part in sys.argv[2:] or PARTS:
            PARTS[part](source, Path(scratch))
