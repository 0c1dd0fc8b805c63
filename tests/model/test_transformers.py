"""The model computes what transformers computes."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from raymega.engine.engine import Engine
from raymega.parallel.mesh import Mesh
from tests.tiny import tiny_job

BERT_HEAD = {
    r"head\.dense": "cls.predictions.transform.dense",
    r"head\.norm": "cls.predictions.transform.LayerNorm",
    r"head\.bias": "cls.predictions.bias",
    r"head\.pooler": "bert.pooler.dense",
    r"head\.sentence": "cls.seq_relationship",
    r"embeddings\.words": "bert.embeddings.word_embeddings",
    r"embeddings\.positions": "bert.embeddings.position_embeddings",
    r"embeddings\.types": "bert.embeddings.token_type_embeddings",
    r"blocks\.(\d)\.attention\.output": r"bert.encoder.layer.\1.attention.output.dense",
    r"blocks\.(\d)\.attention\.": r"bert.encoder.layer.\1.attention.self.",
    r"blocks\.(\d)\.mlp\.up": r"bert.encoder.layer.\1.intermediate.dense",
    r"blocks\.(\d)\.mlp\.down": r"bert.encoder.layer.\1.output.dense",
}
NAMES = {
    "bert": BERT_HEAD
    | {
        r"embeddings\.norm": "bert.embeddings.LayerNorm",
        r"blocks\.(\d)\.attention_norm": r"bert.encoder.layer.\1.attention.output.LayerNorm",
        r"blocks\.(\d)\.mlp_norm": r"bert.encoder.layer.\1.output.LayerNorm",
    },
    "megatron-bert": BERT_HEAD
    | {
        r"blocks\.(\d)\.attention_norm": r"bert.encoder.layer.\1.attention.ln",
        r"blocks\.(\d)\.mlp_norm": r"bert.encoder.layer.\1.ln",
        "norm": "bert.encoder.ln",
    },
    "gpt2": {
        r"embeddings\.words": "transformer.wte",
        r"embeddings\.positions": "transformer.wpe",
        r"blocks\.(\d)\.attention_norm": r"transformer.h.\1.ln_1",
        r"blocks\.(\d)\.mlp_norm": r"transformer.h.\1.ln_2",
        r"blocks\.(\d)\.attention\.output": r"transformer.h.\1.attn.c_proj",
        r"blocks\.(\d)\.attention\.\w+": r"transformer.h.\1.attn.c_attn",
        r"blocks\.(\d)\.mlp\.up": r"transformer.h.\1.mlp.c_fc",
        r"blocks\.(\d)\.mlp\.down": r"transformer.h.\1.mlp.c_proj",
        "norm": "transformer.ln_f",
    },
    "llama": {
        r"embeddings\.words": "model.embed_tokens",
        r"head\.words": "lm_head",
        r"blocks\.(\d)\.attention_norm": r"model.layers.\1.input_layernorm",
        r"blocks\.(\d)\.mlp_norm": r"model.layers.\1.post_attention_layernorm",
        r"blocks\.(\d)\.attention\.(\w)\w+": r"model.layers.\1.self_attn.\2_proj",
        r"blocks\.(\d)\.mlp\.(\w+)": r"model.layers.\1.mlp.\2_proj",
        "norm": "model.norm",
    },
}


def reference(style, model):
    shape = {"vocab_size": model.vocab_size, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": model.max_positions or 512, "pad_token_id": None}
    if style == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    shape["intermediate_size"] = model.ffn_size
    if style == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**shape, num_key_value_heads=2, rms_norm_eps=1e-5))
    if style == "bert":
        return hf.BertForPreTraining(hf.BertConfig(**shape))
    return hf.MegatronBertForPreTraining(hf.MegatronBertConfig(**shape, layer_norm_eps=1e-5, hidden_act="gelu_new"))


def counterpart(style, name, tensors):
    """Return a view of transformers' tensor that is laid out as ours."""
    pattern = next(pattern for pattern in NAMES[style] if re.match(pattern, name))
    tensor = tensors[re.sub(pattern, NAMES[style][pattern], name, count=1)]
    if style == "gpt2" and re.search(r"(attention|mlp)\.", name):
        tensor = tensor.t()
        if part := re.search("query|key|value", name):
            tensor = tensor.chunk(3)[["query", "key", "value"].index(part[0])]
    return tensor


def reference_loss(theirs, samples):
    def padded(rows, value=0):
        return pad_sequence([torch.as_tensor(row).long() for row in rows], batch_first=True, padding_value=value)

    ids, labels = padded(s.ids for s in samples), padded((s.fields["labels"] for s in samples), -100)
    if samples[0].types is None:
        return F.cross_entropy(theirs(ids).logits.flatten(0, 1), labels.flatten())
    labels = torch.full_like(ids, -100)
    for row, sample in enumerate(samples):
        labels[row, sample.wanted[1:]] = torch.as_tensor(sample.fields["labels"][1:]).long()
    return theirs(
        ids,
        attention_mask=padded(s.ids * 0 + 1 for s in samples),
        token_type_ids=padded(s.types for s in samples),
        labels=labels,
        next_sentence_label=padded(s.fields["sentence_label"] for s in samples)[:, 0],
    ).loss


@pytest.mark.parametrize("kernel", ["keyed", "fused"])
@pytest.mark.parametrize("style", NAMES)
def test_loss_and_gradients_match(corpus, style, kernel):
    settings = {"model__dropout": 0, "model__attention_dropout": 0, "model__attention_kernel": kernel}
    settings |= {"model__num_kv_heads": 2} if style == "llama" else {}
    if "bert" not in style:
        settings |= {"data__seq_len": 150, "model__vocab_size": 2500}  # several blocks of queries and tiles of logits
    job = tiny_job(
        corpus, "bert" if "bert" in style else "gpt", model__style=style, train__precision="fp32", **settings
    )
    engine, theirs = Engine(job, Mesh()), reference(style, job.arch).eval()
    generator, weights = torch.Generator().manual_seed(0), dict(theirs.named_parameters(remove_duplicate=False))
    with torch.no_grad():
        for shard in engine.shards:  # large weights, and no zero bias or unit gain, so that every term matters
            ours = shard.slice_of(shard.weight).data.normal_(shard.spec.mean, 0.15, generator=generator)
            counterpart(style, shard.name, weights).copy_(ours)
    assert engine.num_parameters == sum(parameter.numel() for parameter in theirs.parameters())

    measured = engine.forward_backward(engine.splitter.load(job.data.train, range(8)))
    loss = reference_loss(theirs, job.data.train.samples(range(8)))
    loss.backward()

    assert measured.loss == pytest.approx(loss.item(), abs=1e-5)
    grads = {name: weight.grad for name, weight in weights.items()}
    for shard in engine.shards:
        torch.testing.assert_close(
            shard.slice_of(shard.grad).data, counterpart(style, shard.name, grads), rtol=0, atol=1e-5
        )
    assert measured.grad_norm == pytest.approx(
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1e9).item(), rel=1e-5
    )
