"""The batch, the run's length, the schedule, the loss scale and the run folder."""

import re
from pathlib import Path

from raymega.config.batches import steps_within
from raymega.config.schema import TrainConfig
from raymega.importers.deepspeed_json import fixed_scale
from raymega.importers.megatron.arguments import Flags
from raymega.importers.megatron.flags import left_open
from raymega.importers.sheet import Sheet, count, list_of, number, whole

_SCHEDULES = {name: name for name in ("constant", "linear", "cosine", "wsd")} | {"inverse-square-root": "inverse_sqrt"}
_WSD_STYLES = {name: name for name in ("exponential", "linear", "cosine", "minus_sqrt")}
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadamw": "adamw", "lamb": "lamb"}
_MAX_RAMP_STEPS = 5_000_000


def map_training(sheet: Flags, ranks: int | None, json: Sheet | None) -> None:
    _map_batch(sheet, ranks, json)
    _map_schedule(sheet, _map_length(sheet))
    sheet.choose("--optimizer", "optim.kind", _OPTIMIZERS, "adam")
    betas = [sheet.get("--adam-beta1", number, 0.9), sheet.get("--adam-beta2", number, 0.999)]
    for name in ("--adam-beta1", "--adam-beta2"):
        if name in sheet:
            sheet.give(name, {"optim.betas": betas})
    _map_precision(sheet)
    if "--recompute-granularity" in sheet:
        kinds = {"full": "full", "selective": "selective"}
        sheet.choose("--recompute-granularity", "layout.recompute", kinds, "selective")


def _map_batch(sheet: Flags, ranks: int | None, json: Sheet | None) -> None:
    draft, name = sheet.draft, "--global-batch-size"
    micro = draft.values.get("layout.micro_batch")
    replica = draft.values.get("layout.tensor", 1) * draft.values.get("layout.pipeline", 1)
    replica *= _known(sheet, "--context-parallel-size")
    replicas = ranks // replica if ranks and ranks % replica == 0 else None
    if name in sheet:
        sheet.take(name, "train.global_batch", count)
    elif json is not None and "train_batch_size" in json:
        json.take("train_batch_size", "train.global_batch", count)
    elif replicas and sheet.get("--micro-batch-size", count):
        draft.assume("train.global_batch", micro * replicas, f"{name} is not set: one micro-batch for each replica")
    else:
        raise sheet.error(name, "is not set, and the micro-batch and the number of ranks do not give it; add it")
    batch, ramp = (
        draft.values["train.global_batch"],
        sheet.take("--rampup-batch-size", "train.rampup", list_of(3, count)),
    )
    if ramp and ramp[2] // ramp[0] > _MAX_RAMP_STEPS:
        raise sheet.error("--rampup-batch-size", f"ramps for over {_MAX_RAMP_STEPS:,} first batches; shorten it")
    for what, size in (("global batch", batch), ("first batch of the ramp-up", ramp[0] if ramp else 0)):
        if micro and replicas and size % (micro * replicas):
            draft.findings.append(
                f"Megatron refuses the {what}: {size} is not a multiple of {micro} samples x {replicas} replicas. "
                "raymega divides it unevenly."
            )


def _known(sheet: Flags, name: str) -> int:
    return 1 if name in sheet and sheet.cells[name].unknown else int(sheet.get(name, count, 1))


def _map_length(sheet: Flags) -> float:
    """Set the steps, and return the length that Megatron's schedule takes by default, in full batches."""
    values = sheet.draft.values
    batch, name = values["train.global_batch"], sheet.first("--train-iters", "--train-samples", "--train-tokens")
    if name not in sheet:
        raise sheet.error(name, "is not set, nor is --train-samples; add one")
    train = TrainConfig(global_batch=batch, rampup=values.get("train.rampup"))
    samples = sheet.get(name, whole) * _samples_in(sheet, name)
    steps = sheet.get(name, whole) if name == "--train-iters" else steps_within(train, samples)[0]
    sheet.give(name, {"train.steps": steps})
    if name != "--train-iters":
        sheet.draft.comments["train.steps"] = f"{samples:,.0f} samples, in whole batches"
    if name == "--train-iters" and "--train-samples" in sheet:
        sheet.draft.findings.append("Megatron refuses --train-iters together with --train-samples. The first is used.")
    if name != "--train-tokens" and "--train-tokens" in sheet:
        most = steps_within(train, sheet.get("--train-tokens", whole) / values["data.seq_len"])[0]
        sheet.give("--train-tokens", {"train.steps": min(steps, most)})
        if most < steps:
            sheet.draft.comments["train.steps"] = "where --train-tokens ends the run"
            values["optim.decay_steps"] = _tidy(samples / batch)
    return float(samples / batch)


def _samples_in(sheet: Flags, name: str) -> float:
    """Return the samples in one of the units that a flag counts."""
    values = sheet.draft.values
    units = {"iters": values["train.global_batch"], "samples": 1, "tokens": 1 / values["data.seq_len"]}
    return units[name.rpartition("-")[2]]


def _steps(sheet: Flags, stem: str) -> tuple[str, float | None]:
    """Return the flag that gives a phase's length, and that length in full batches. Tokens take precedence."""
    names = [f"{stem}-{unit}" for unit in ("tokens", "iters", "samples")]
    name = next((name for name in names if sheet.get(name, whole)), sheet.first(names[1], *names))
    length = sheet.get(name, whole)
    batch = sheet.draft.values["train.global_batch"]
    return name, None if length is None else _tidy(length * _samples_in(sheet, name) / batch)


def _tidy(steps: float) -> float:
    steps = round(steps, 9)  # so that 0.07 x 100 is 7
    return int(steps) if steps == int(steps) else steps


def _map_schedule(sheet: Flags, length: float) -> None:
    draft = sheet.draft
    style = sheet.choose("--lr-decay-style", "optim.schedule", _SCHEDULES, "linear")
    name, decay = _steps(sheet, "--lr-decay")
    if decay:
        whole_run = decay == _tidy(length) and "optim.decay_steps" not in draft.values
        sheet.give(name, {"optim.decay_steps": None if whole_run else decay})
    name, warmup = _steps(sheet, "--lr-warmup")
    if "--lr-warmup-fraction" in sheet:
        if warmup:
            draft.findings.append(f"Megatron refuses --lr-warmup-fraction together with {name}. The fraction is used.")
        name, share = "--lr-warmup-fraction", sheet.get("--lr-warmup-fraction", number)
        warmup = _tidy(share * (decay or length))
        draft.comments["optim.warmup_steps"] = f"{share:g} of the decay's length"
    sheet.give(name, {"optim.warmup_steps": warmup or 0})
    if style == "wsd":
        name, final = _steps(sheet, "--lr-wsd-decay")
        if not final:
            raise sheet.error(name, "is needed by the WSD schedule; add it")
        sheet.give(name, {"optim.wsd_decay_steps": final})
        sheet.choose("--lr-wsd-decay-style", "optim.wsd_style", _WSD_STYLES, "exponential")


def _map_precision(sheet: Flags) -> None:
    if "--fp16" in sheet and "--bf16" in sheet:
        sheet.draft.findings.append("Megatron refuses --fp16 together with --bf16. bf16 is used.")
    if "train.precision" not in sheet.draft.values:
        sheet.draft.assume("train.precision", "fp32", "neither --fp16 nor --bf16 is set")
    if sheet.draft.values["train.precision"] != "fp16" or "--deepspeed" in sheet:
        return
    if scale := sheet.get("--loss-scale", number):
        return sheet.give("--loss-scale", fixed_scale(scale))
    sheet.take("--initial-loss-scale", "optim.loss_scale.initial", number, 2**32)
    sheet.take("--min-loss-scale", "optim.loss_scale.minimum", number)
    sheet.take("--loss-scale-window", "optim.loss_scale.window", count)
    sheet.take("--hysteresis", "optim.loss_scale.hysteresis", count)


def map_run(sheet: Flags, path: str) -> None:
    draft = sheet.draft
    if not left_open(sheet, "--eval-iters", "run.eval_samples"):
        batches = sheet.get("--eval-iters", whole, 100)
        samples = {"run.eval_samples": batches * draft.values["train.global_batch"]}
        sheet.give("--eval-iters", samples if batches else {"run.eval_every": 0})
    if not sheet.path("--save", "run.dir"):
        name = re.sub(r"[^\w.-]+", "-", Path(path).stem)
        draft.assume("run.dir", f"runs/{name}", "--save is not set, so Megatron saves nothing")
    if "--pretrained-checkpoint" in sheet:
        sheet.path("--pretrained-checkpoint", "model.init_from")
    elif "--load" in sheet and ("--finetune" in sheet or _folder(sheet, "--load") != _folder(sheet, "--save")):
        sheet.path("--load", "model.init_from")
        if "--finetune" not in sheet:
            draft.findings.append(
                "--load is not the folder of --save. raymega takes only the weights from it, and starts at step 1; "
                "if it holds no checkpoint, set model.init_from to null."
            )
    sheet.skip("--load", "raymega resumes its own checkpoints in run.dir; model.init_from reads Megatron's")
    sheet.skip("--finetune", "model.init_from takes only weights")


def _folder(sheet: Flags, name: str) -> str:
    return str(sheet.cells[name].value).rstrip("/") if name in sheet else ""
