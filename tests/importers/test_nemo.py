"""NeMo's Hydra YAML."""

import math
import re

import pytest
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from raymega.config.check import check_model
from raymega.config.decode import encode, flatten
from raymega.errors import UserError
from raymega.importers import nemo
from tests.importers.conversions import config_of, convert, found, settings

GPT = """\
trainer:
  devices: [0, 1]
  num_nodes: 2
  max_steps: 100
  max_time: "00:01:30:00"
  precision: bf16-mixed
model:
  micro_batch_size: 2
  global_batch_size: 16
  encoder_seq_length: 64
  num_layers: 2
  hidden_size: 32
  ffn_hidden_size: ${multiply:3, ${.hidden_size}}
  num_attention_heads: 4
  data:
    seq_length: ${training.model.encoder_seq_length}
    data_prefix: [.25, "${root}/a", .75, "${oc.env:CORPUS,/b}"]
  optim:
    lr: 6e-4
"""
T5 = """\
defaults:
  - .@model.encoder: stack
  - .@model.decoder: stack
trainer:
  max_steps: 10
model:
  micro_batch_size: 2
  tokens_head_bias: false
  decoder: {num_layers: 1}
  data: {seq_length: 64, data_prefix: [books]}
  optim: {lr: 1e-3}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **variables):
        variables = {name.replace("__", "."): value for name, value in variables.items()}
        return convert(nemo, tmp_path / "job.yaml", text, variables=variables)

    return read


def test_interpolation_and_defaults(read, monkeypatch):
    monkeypatch.setenv("CORPUS", "/never")
    config = config_of(read(GPT))
    assert (config.task.kind, config.model.ffn_size, config.data.seq_len, config.optim.lr) == ("gpt", 96, 64, 6e-4)
    assert (config.data.paths, config.data.weights) == (("???/a", "/b"), (0.25, 0.75))
    assert (config.cluster.workers, config.train.precision, config.run.stop_after_minutes) == (4, "bf16", 90)
    assert (config.optim.schedule, config.optim.clip_grad, config.optim.weight_decay) == ("constant", 0, 0)


def test_variables_fill_gaps_and_override_keys(read):
    config = config_of(read(GPT, root="/r", CORPUS="/c", model__hidden_size="64"))
    assert (config.data.paths, config.model.ffn_size) == (("/r/a", "/c"), 192)


@pytest.mark.parametrize(
    ("sched", "expected"),
    [
        ("name: CosineAnnealing, warmup_steps: 9, constant_steps: 20", {"decay_steps": 80, "warmup_init_lr": 0}),
        ("name: CosineAnnealing, warmup_steps: 9, constant_steps: 500", {"decay_steps": 10}),
        ("name: CosineAnnealing, warmup_steps: 9", {"decay_steps": None, "warmup_init_lr": 6e-5}),
        ("name: WarmupAnnealing, warmup_ratio: 0.095", {"schedule": "linear", "warmup_steps": 9}),
        ("name: InverseSquareRootAnnealing, warmup_steps: 9", {"warmup_steps": 10, "step_offset": 1}),
    ],
)
def test_schedules(read, sched, expected):
    optim = config_of(read(f"{GPT}    sched: {{{sched}}}\n")).optim
    assert {key: getattr(optim, key) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("bias: false; qkv_bias: true", {"bias": False, "qkv_bias": True}),
        ("normalization: layernorm1p", {"norm": "layernorm", "zero_centered_gain": True}),
        ("layernorm_zero_centered_gamma: true; qk_layernorm: false", {"zero_centered_gain": True, "qk_norm": None}),
        ("apply_embedding_scaling: true; qk_layernorm: true", {"scale_embeddings": True, "qk_norm": True}),
        ("activation: fast-geglu; bias_activation_fusion: false", {"activation": "exact_geglu"}),
        ("activation: geglu; bias_activation_fusion: false; openai_gelu: true", {"activation": "geglu"}),
        ("window_size: [4096, 0]", {"window": 4097}),
        ("mcore_customization_config: {query_pre_attn_scalar: 224}", {"query_scalar": 224}),
        (
            "position_embedding_type: rope; seq_len_interpolation_factor: 2; rotary_interleaved: true",
            {"rotary_scaling.kind": "linear", "rotary_scaling.factor": 2},
        ),
        (
            "position_embedding_type: rope; scale_positional_embedding: true; scale_factor: 32; low_freq_factor: 2",
            {"rotary_scaling.kind": "llama3", "rotary_scaling.factor": 32, "rotary_scaling.low_freq_factor": 2},
        ),
        ("scale_positional_embedding: false; scale_factor: 8; window_size: null", {"rotary_scaling": None}),
    ],
)
def test_the_keys_of_newer_families(read, keys, expected):
    conversion = read(GPT + "".join(f"  {key}\n" for key in keys.split("; ")))
    config = config_of(conversion)
    check_model(config)
    model = flatten(encode(config.model))
    assert {key: model[key] for key in expected} == expected
    assert not settings(conversion, "unsupported") and not settings(conversion, "not understood")


def test_gemma_2_is_unsupported_and_an_idle_key_is_pointed_out(read):
    text = GPT + "  name: megatron_gemma2\n  mcore_customization_config: {final_logit_softcapping: 30}\n"
    assert re.fullmatch(r"model\.name: .* \| .*final_logit_softcapping: 30", settings(read(text), "unsupported"))
    assert found(read(GPT + "  window_size: [8, 0]\n"), "Without mcore_gpt, NeMo does not read window_size")
    assert not found(read(GPT + "  window_size: [8, 0]\n  mcore_gpt: true\n"), "window_size")


@pytest.mark.parametrize(("std", "expected"), [("0.5", 0.5), ("0.015", None)])
def test_t5s_embeddings_keep_a_deviation_of_their_own(read, std, expected):
    deviations = {f"model__{stack}__init_method_std": "0.015" for stack in ("encoder", "decoder")}
    model = config_of(read(T5, model__embedding_init_method_std=std, **deviations)).model
    assert (model.init_std, model.embedding_init_std) == (0.015, expected)


def test_every_setting_is_accounted_for(read):
    conversion = read(GPT + "  headscale: true\n  activation: squared-relu\n  novelty: 1\n  onnx_safe: false\n")
    assert settings(conversion, "unsupported") == "model.activation: squared-relu | model.headscale: True"
    assert settings(conversion, "not understood") == "model.novelty: 1"
    assert {entry.line for entry in conversion.entries} >= {*range(2, 7), *range(8, 15), 16, 17, *range(19, 24)}


def test_bert_and_a_batch_that_nemo_refuses(read):
    conversion = read(GPT + "  bert_binary_head: false\n", model__global_batch_size="12")
    assert config_of(conversion).task.sentence_task == "none" and found(conversion, "12 is not a multiple")


def test_includes_are_mounted_and_overridden(read, tmp_path):
    (tmp_path / "stack.yaml").write_text("num_layers: 3\nhidden_size: 32\nnum_attention_heads: 2\nactivation: geglu\n")
    conversion = read(T5)
    model = config_of(conversion).model
    assert (model.num_layers, model.num_decoder_layers, model.activation) == (3, 1, "geglu")
    assert not settings(conversion, "unsupported")
    assert "decoder.hidden_size: 16" in settings(read(T5, model__decoder__hidden_size="16"), "unsupported")


def test_a_missing_include_is_assumed(read):
    plain, ul2 = read(T5), read(T5.replace("stack", "ul2_nl24"))
    assert found(plain, "stack.yaml is missing") and found(plain, "num_layers=12") and found(plain, "norm=layernorm")
    assert found(ul2, "num_layers=24") and "model.activation=swiglu" in settings(ul2, "assumed")


def test_another_kind_of_job_is_refused(read):
    with pytest.raises(UserError, match="pre-trains GPT"):
        read(GPT.replace("data_prefix", "image_folders"))


def test_a_file_that_includes_itself(read):
    with pytest.raises(UserError, match="include itself"):
        read("defaults:\n  - job\n" + GPT)


@pytest.mark.parametrize(
    ("value", "message"),
    [("${depth}", "--var depth="), ("${.num_layers}", "refers to itself"), ("two", "make it a number"), (math.inf, "")],
)
def test_a_needed_value_names_its_line(read, value, message):
    with pytest.raises(UserError, match=f"job.yaml, line 11: model.num_layers .*{message}"):
        read(GPT.replace("num_layers: 2", f"num_layers: {value}"))


def test_a_long_blend_in_one_string_is_within_the_limits(read):
    blend = " ".join(f"0.01 ${{root}}/my-gpt3_{number:02}_text_document" for number in range(150))
    assert config_of(read(f"{GPT}extra: {blend}\n")).model.num_layers == 2


def test_expansion_is_bounded(read):
    with pytest.raises(UserError, match="takes the interpolations over"):
        read(GPT + "k0: x\n" + "".join(f"k{n + 1}: '{f'${{k{n}}}' * 10}'\n" for n in range(12)))


@pytest.mark.parametrize(
    "value",
    ["${oc.env:DEPTH}", "${env:DEPTH}", "${oc.decode:${oc.env:DEPTH}}", "${oc.${name}:DEPTH}", "${own:2}", "${f:(2)}"],
)
def test_no_registered_resolver_is_called_or_changed(read, monkeypatch, value):
    calls = []
    monkeypatch.setenv("DEPTH", "2")
    monkeypatch.setitem(BaseContainer._resolvers, "own", lambda *args: calls.append(args))
    registered = dict(BaseContainer._resolvers)
    with pytest.raises(UserError, match=r"line 11: model\.num_layers is needed, but .*add --var"):
        read(GPT.replace("num_layers: 2", f"num_layers: {value}") + "name: env\n")
    assert not calls and registered == BaseContainer._resolvers
    assert OmegaConf.create({"depth": "${oc.env:DEPTH}"}).depth == "2"


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ("${oc.env:CORPUS,007}/a", "007/a"),
        (r"/\${root}", "/${root}"),
        ("/${model.${key}}", "/2"),
        ("${oc.env:A,}/a", "/a"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_defaults_escapes_and_computed_keys(read, value, path):
    text = GPT.replace('"${root}/a"', f"'{value}'") + "key: num_layers\n"
    assert config_of(read(text)).data.paths[0] == path


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${a}" * 3000, "characters long"),
        ("${" * 2000 + "a" + "}" * 2000, "over the limit"),
        ("${" * 250 + "a" + "}" * 250, "too deeply"),
    ],
    ids=["long", "costly", "deep"],
)
def test_parsing_is_bounded(read, value, message):
    with pytest.raises(UserError, match=f"line 20: extra .*{message}"):
        read(f"{GPT}extra: {value}\n")
