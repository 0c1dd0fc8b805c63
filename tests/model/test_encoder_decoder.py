"""The encoder-decoder against transformers' T5, and the pre-norm BERT against its definition."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from raymega.data.batch import collate
from raymega.engine.engine import Engine
from raymega.model.attention import Context
from raymega.model.inputs import to_inputs
from raymega.model.positions import relative_buckets
from raymega.parallel.mesh import Mesh
from tests.shared import golden
from tests.tiny import tiny_job

NO_DROPOUT = {"model__dropout": 0, "model__attention_dropout": 0}


def t5_name(name, gated):
    stack, name = ("decoder", name.removeprefix("decoder_")) if name.startswith("decoder_") else ("encoder", name)
    mlp = 2 if stack == "decoder" else 1
    for pattern, replacement in {
        r"embeddings\.words": "shared",
        "relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        r"^norm": f"{stack}.final_layer_norm",
        r"^blocks\.(\d)": rf"{stack}.block.\1.layer",
        "attention_norm": "0.layer_norm",
        "cross_norm": "1.layer_norm",
        "mlp_norm": f"{mlp}.layer_norm",
        r"cross_attention\.(\w)\w+": r"1.EncDecAttention.\1",
        r"\.attention\.(\w)\w+": r".0.SelfAttention.\1",
        r"mlp\.gate": f"{mlp}.DenseReluDense.wi_0",
        r"mlp\.up": f"{mlp}.DenseReluDense.{'wi_1' if gated else 'wi'}",
        r"mlp\.down": f"{mlp}.DenseReluDense.wo",
    }.items():
        name = re.sub(pattern, replacement, name)
    return name


@pytest.mark.parametrize(("kernel", "activation"), [("keyed", "relu"), ("fused", "swiglu")])
def test_loss_and_gradients_match_t5(corpus, kernel, activation):
    settings = {"model__attention_kernel": kernel, "model__activation": activation, "model__num_decoder_layers": 3}
    job = tiny_job(corpus, "ul2", model__style="t5", train__precision="fp32", **settings, **NO_DROPOUT)
    engine, shape = Engine(job, Mesh()), {"d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": job.arch.ffn_size}
    shape |= {"feed_forward_proj": "gated-silu" if job.arch.gated else "relu", "vocab_size": job.arch.vocab_size}
    theirs = hf.T5ForConditionalGeneration(hf.T5Config(num_layers=2, num_decoder_layers=3, **shape)).eval()
    generator, weights = torch.Generator().manual_seed(0), dict(theirs.named_parameters())
    pairs = [(shard, weights[t5_name(shard.name, job.arch.gated)]) for shard in engine.shards]
    assert len(pairs) == len(weights)
    for shard, weight in pairs:
        weight.data.copy_(shard.slice_of(shard.weight).data.normal_(shard.spec.mean, 0.15, generator=generator))

    def padded(rows, value=0):
        return pad_sequence([torch.as_tensor(row).long() for row in rows], batch_first=True, padding_value=value)

    samples = job.data.train.samples(range(8))
    inputs = {"input_ids": padded(s.ids for s in samples), "attention_mask": padded(s.ids * 0 + 1 for s in samples)}
    logits = theirs(**inputs, decoder_input_ids=padded(s.decoder_ids for s in samples)).logits
    each = F.cross_entropy(
        logits.transpose(1, 2), padded((s.fields["labels"] for s in samples), -100), reduction="none"
    )
    denoisers = padded((s.fields["denoiser"] for s in samples), -1)
    each[denoisers >= 0].mean().backward()
    measured = engine.forward_backward(engine.splitter.load(job.data.train, range(8)))

    assert measured.loss == pytest.approx(each[denoisers >= 0].mean().item(), abs=1e-5)
    parts = {f"lm/{name}": each[denoisers == n].mean().item() for n, name in enumerate("rsx") if (denoisers == n).any()}
    assert measured.losses == pytest.approx({"lm": measured.loss, **parts}, abs=1e-5)
    for shard, weight in pairs:
        torch.testing.assert_close(shard.slice_of(shard.grad).data, weight.grad, rtol=0, atol=1e-5)


def test_buckets_match_nemo():
    data = golden("relative_buckets.json")
    for stack in ("encoder", "decoder"):
        assert (
            relative_buckets(torch.tensor(data["key_minus_query"]), 32, 128, stack == "decoder").tolist() == data[stack]
        )


def test_in_the_pre_norm_variant_the_embeddings_never_enter_the_residual_stream(corpus):
    job = tiny_job(corpus, model__style="habana-bert", **NO_DROPOUT)
    engine = Engine(job, Mesh())
    engine.initialise()
    assert engine.num_parameters == Engine(tiny_job(corpus, model__style="bert"), Mesh()).num_parameters
    model, inputs = engine.model, to_inputs(collate(job.data.train.samples(range(3)), range(3)), engine.kernels, None)
    context, (first, second) = Context(inputs.rows, None, inputs.rows), model.all_blocks
    layers = [
        lambda x: first.attention(x, context),
        lambda x: first.mlp(x, context)[0],
        lambda x: second.attention(x, context),
        lambda x: second.mlp(x, context)[0],
    ]
    x, residual = model.embeddings(inputs.ids, inputs.types, inputs.rows), 0
    for layer, norm in zip(layers, [first.mlp_norm, second.attention_norm, second.mlp_norm, model.norm], strict=True):
        residual = residual + layer(x)
        x = norm(residual)
    real = inputs.outputs.offsets[-1]
    torch.testing.assert_close(model.encode(inputs)[:real], x[inputs.wanted][:real], rtol=0, atol=1e-12)
