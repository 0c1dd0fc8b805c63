"""The flags of Habana's `run_pretraining.py`, and the two JSON files that they name."""

import re
from pathlib import PurePosixPath

from raymega.importers import deepspeed_json
from raymega.importers.bert_json import assume_shape, map_bert
from raymega.importers.readers import side_sheet
from raymega.importers.sheet import Sheet, count, list_of, number, whole
from raymega.importers.source import Source

SWITCHES = (
    r"--(resume_from_checkpoint|skip_checkpoint|phase2|do_train|deepspeed|no_cuda|run_loss_in_fp32"
    r"|checkpoint_activations|(use|disable|enable)_\w+|log_(model|fwd|bwd)_\w+)"
)
_OPTIMIZERS = (
    {"lans": "lans"}
    | dict.fromkeys(("nvlamb", "fused_lamb", "nvlamb_exp", "ds_fused_lamb"), "lamb")
    | dict.fromkeys(("adamw", "fused_adamw", "adam"), "adamw")
)
_EPSILONS = dict.fromkeys(("lans", "nvlamb", "fused_lamb", "fused_adamw"), 1e-6)
_LACKING = {
    "adam": "torch's Adam adds the decay to the gradient; here it is decoupled",
    "nvlamb_exp": "this LAMB clamps its trust ratio; raymega's does not",
    "ds_fused_lamb": "this LAMB clamps its trust ratio; raymega's does not",
}
# Layers, width and heads of Habana's published models, by the size in their file's name.
_PUBLISHED = {"1.5b": (48, 1600, 25), "5b": (63, 2560, 40)}
_REASONS = (
    (r"--(deepspeed|do_train|local_rank|use_env|use_hpu|no_cuda)", "it starts the program on its own hardware"),
    (r"--resume_(from_checkpoint|step)", "raymega resumes whenever the run folder holds a checkpoint"),
    (r"--(bert_model|num_train_epochs|(init_)?loss_scale)", "the script never uses it"),
    (r"--(disable_progress_bar|profile\w*|log_\w+|tensor_logger_\w+)", "raymega has its own logs"),
    (r"--(enable_\w*compile\w*|checkpoint_activations_interval)", "it concerns only speed or memory"),
    (r"--run_loss_in_fp32", "raymega always computes the loss in fp32"),
    (r"--disable_random_sampler", "raymega has its own order, which no layout changes"),
    (r"--phase1_end_step", "raymega counts each phase's steps from 0"),
    (
        r"--(learning_rate|betas|use_lr_scheduler|(warmup|constant)_proportion|scheduler_degree|use_ds_lamb_\w+)",
        "it has no effect with this optimizer and scheduler",
    ),
)


def map_pretraining(source: Source, flags: Sheet, workers: int | None) -> None:
    draft = flags.draft
    draft.assume("task.kind", "bert", "the program pre-trains BERT")
    draft.assume("task.sentence_task", "next", "the shards' labels are for next-sentence prediction")
    _map_model(source, flags)
    _map_data(flags)
    _map_run(flags)
    engine = _open_engine(source, flags, workers)
    _map_optimizer(flags, engine)
    _map_schedule(flags, engine)
    _review(flags)
    deepspeed_json.close(engine)
    flags.close(_REASONS)


def _map_model(source: Source, flags: Sheet) -> None:
    draft, named = flags.draft, flags.get("--bert_model", str, "")
    if (sheet := side_sheet(source, flags, "--config_file")) is not None:
        map_bert(sheet, pretrained=False)
    else:
        _assume_model(flags, named)
    layers, hidden = draft.values["model.num_layers"], draft.values["model.hidden_size"]
    if named and (layers, hidden) != ((12, 768) if "base" in named else (24, 1024)):
        draft.findings.append(f"--bert_model={named} is not the model: that has {layers} layers of width {hidden}.")
    if draft.values["model.style"] == "habana-bert":
        draft.comments["model.style"] = "the embeddings stay out of the residual stream"
    if "--checkpoint_activations" in flags:
        flags.give("--checkpoint_activations", {"layout.recompute": "full"})


def _assume_model(flags: Sheet, named: str) -> None:
    draft, why = flags.draft, "the model's JSON file is missing"
    name = PurePosixPath(str(flags.cells["--config_file"].value)).name if "--config_file" in flags else ""
    size = re.search(r"[\d.]+b(?![a-z])", name.lower())
    shape = _PUBLISHED.get(size[0]) if size else None
    draft.assume("model.style", "habana-bert" if shape else "bert", why)
    if shape:
        for key, value in zip(("num_layers", "hidden_size", "num_heads", "max_positions"), (*shape, 512), strict=True):
            draft.assume(f"model.{key}", value, why)
    else:
        assume_shape(flags, name if re.search("base|large", name) else named, why)
    draft.assume("model.vocab_size", 30522, why)
    draft.findings.append(
        f"The model's file {name} is missing, so its shape is guessed from names: {draft.values['model.num_layers']} "
        f"layers of width {draft.values['model.hidden_size']}. Put the file beside the script and import again."
    )


def _map_data(flags: Sheet) -> None:
    draft = flags.draft
    folder = flags.path("--input_dir", "data.paths", required=True, listed=True) or ""
    draft.comments["data.paths"] = "a folder of pre-masked HDF5 shards"
    length = flags.take("--max_seq_length", "data.seq_len", count, 512)
    if (named := re.search(r"seq_len_([1-9]\d{0,5})", folder)) and int(named[1]) != length:
        draft.assume("data.seq_len", int(named[1]), "the name of the shards' folder")
        draft.findings.append(f"--max_seq_length is never used: the shards' rows have {named[1]} tokens, not {length}.")
    flags.take("--max_predictions_per_seq", "task.max_predictions", count)


def _map_run(flags: Sheet) -> None:
    draft = flags.draft
    steps = flags.take("--max_steps", "train.steps", whole, 1000)
    if 0 < (stop := flags.get("--steps_this_run", whole, -1)) < steps:
        flags.give("--steps_this_run", {"run.stop_at_step": stop})
        draft.findings.append(f"--steps_this_run is a step's number, not a count: a resumed run also stops at {stop}.")
    flags.skip("--steps_this_run", "the run goes on to --max_steps")
    flags.take("--seed", "train.seed", whole, 42)
    flags.path("--output_dir", "run.dir")
    flags.take("--num_steps_per_checkpoint", "run.checkpoint_every", whole, 100)
    if "--skip_checkpoint" in flags:
        flags.give("--skip_checkpoint", {"run.checkpoint_every": 0})
    draft.assume("run.keep_last", None, "the script never deletes a checkpoint")
    draft.assume("run.eval_every", 0, "the script has no validation")
    flags.take("--log_freq", "run.log_every", count, 1)
    if "--json-summary" in flags:
        flags.give("--json-summary", {"run.dllogger": PurePosixPath(str(flags.cells["--json-summary"].value)).name})
    if "--phase2" in flags:
        first = draft.values.get("run.dir", "runs/default")
        flags.give("--phase2", {"model.init_from": first, "run.dir": f"{first}-phase2"})
        draft.findings.append(
            "Phase 2 starts from phase 1's weights, in a new folder; the optimizer's moments restart."
        )


def _open_engine(source: Source, flags: Sheet, workers: int | None) -> Sheet:
    draft = flags.draft
    if (engine := side_sheet(source, flags, "--deepspeed_config")) is not None:
        deepspeed_json.map_batch(engine, workers)
        deepspeed_json.map_precision(engine)
        deepspeed_json.map_clipping(engine)
        deepspeed_json.map_zero(engine)
        return engine
    published = {"train.global_batch": 12288, "train.precision": "bf16", "optim.clip_grad": 1.0, "layout.zero": 1}
    for key, value in published.items():
        draft.assume(key, value, "DeepSpeed's JSON file is missing; this is Habana's published value")
    draft.findings.append(
        "DeepSpeed's JSON file is missing, and the batch, precision, clipping and ZeRO stage are only in it. They are "
        "assumed to be 12288, bf16, 1.0 and 1. Put the file beside the script and import again."
    )
    return Sheet(draft, str(flags.cells["--deepspeed_config"].value) if "--deepspeed_config" in flags else "", {})


def _map_optimizer(flags: Sheet, engine: Sheet) -> None:
    if "--optimizer" not in flags:
        if not engine.cells:
            raise flags.error("--optimizer", "is not set, and DeepSpeed's JSON is missing; put it beside the script")
        deepspeed_json.map_optimizer(engine)
        if flags.draft.values.get("optim.weight_decay", 0.01) != 0.01:
            flags.draft.findings.append("The script's own weight decay, 0.01, wins over the one in DeepSpeed's file.")
    else:
        name = flags.choose("--optimizer", "optim.kind", _OPTIMIZERS, "lans")
        if name in _LACKING:
            flags.note("unsupported", "--optimizer", _LACKING[name])
        flags.take("--learning_rate", "optim.lr", number, 5e-5)
        flags.take("--betas", "optim.betas", list_of(2, number))
        flags.draft.assume("optim.eps", _EPSILONS.get(name, 1e-8), "the program fixes it")
    flags.draft.assume("optim.weight_decay", 0.01, "the program fixes it")


def _map_schedule(flags: Sheet, engine: Sheet) -> None:
    if "--use_lr_scheduler" not in flags or "--optimizer" not in flags:
        if "--warmup_proportion" in flags:
            flags.draft.findings.append("--warmup_proportion does nothing without --optimizer and --use_lr_scheduler.")
        return deepspeed_json.map_schedule(engine)
    steps = flags.draft.values["train.steps"]
    flags.give("--use_lr_scheduler", {"optim.schedule": "polynomial", "optim.step_offset": 1})
    for name, key, default in (("warmup", "warmup_steps", 0.01), ("constant", "hold_steps", 0.0)):
        length = round(flags.get(f"--{name}_proportion", number, default) * steps, 6)
        flags.give(f"--{name}_proportion", {f"optim.{key}": int(length) if length.is_integer() else length})
    flags.take("--scheduler_degree", "optim.power", number, 1.0)


def _review(flags: Sheet) -> None:
    values, findings = flags.draft.values, flags.draft.findings
    if values["optim.kind"] in ("lans", "lamb") and values["layout.zero"]:
        findings.append(
            f"Under ZeRO, DeepSpeed hands {values['optim.kind'].upper()} one flat slice for each rank, so its "
            "results depend on the number of ranks. raymega takes each tensor's norm, and will not retrace that run."
        )
    if "--resume_from_checkpoint" in flags:
        findings.append(
            "If a checkpoint fails to load, the script trains on from random weights at the old step number. "
            "raymega never does."
        )
    if missing := [name for name in ("--do_train", "--deepspeed") if name not in flags]:
        findings.append(f"The program refuses to start without {' and '.join(missing)}.")
    findings.append("The script never validates. raymega does if the folder has shards with `test` in their names.")
