"""A workload's model, batches and loss in Hugging Face transformers.

The stock peer pads to `data.seq_len` and calls the model with labels. The tuned one does what a careful user can
without rewriting a layer: it pads to the longest row and scores only labelled positions, and may compile.
"""

import numpy as np
import torch
import torch.nn.functional as F
import transformers

IGNORE = -100  # the label that transformers and `cross_entropy` leave out


def build_model(kind, arch):
    """Return a model of raymega's shape, with random weights."""
    # SDPA is the best attention that needs no other package: transformers refuses flex attention with dropout.
    common = {"vocab_size": arch.vocab_size, "use_cache": False, "attn_implementation": "sdpa"}
    if kind == "bert":
        config = transformers.BertConfig(
            num_hidden_layers=arch.num_layers,
            hidden_size=arch.hidden_size,
            num_attention_heads=arch.num_heads,
            intermediate_size=arch.ffn_size,
            max_position_embeddings=arch.max_positions,
            hidden_dropout_prob=arch.dropout,
            attention_probs_dropout_prob=arch.attention_dropout,
            **common,
        )
        return transformers.BertForPreTraining(config).train()
    if kind == "gpt":
        config = transformers.GPT2Config(
            n_layer=arch.num_layers,
            n_embd=arch.hidden_size,
            n_head=arch.num_heads,
            n_inner=arch.ffn_size,
            n_positions=arch.max_positions,
            activation_function="gelu_pytorch_tanh",  # one kernel, where gelu_new is several
            embd_pdrop=arch.dropout,
            resid_pdrop=arch.dropout,
            attn_pdrop=arch.attention_dropout,
            bos_token_id=0,
            eos_token_id=0,
            **common,
        )
        return transformers.GPT2LMHeadModel(config).train()
    config = transformers.T5Config(
        num_layers=arch.num_layers,
        num_decoder_layers=arch.num_decoder_layers,
        d_model=arch.hidden_size,
        num_heads=arch.num_heads,
        d_kv=arch.head_size,
        d_ff=arch.ffn_size,
        feed_forward_proj={"relu": "relu", "swiglu": "gated-silu"}[arch.activation],
        dropout_rate=arch.dropout,
        decoder_start_token_id=0,
        **common,
    )
    return transformers.T5ForConditionalGeneration(config).train()


def stock_batch(kind, samples, seq_len):
    """Return the model's keyword arguments."""
    return _batch(kind, samples, lambda longest: seq_len)


def tuned_batch(kind, samples, multiple=1):
    """Return what `TunedLoss` takes. Rows are padded to the longest, rounded up to `multiple`."""
    batch = _batch(kind, samples, lambda longest: -(-longest // multiple) * multiple)
    if kind != "gpt":
        batch["labelled"] = (batch["labels"].flatten() != IGNORE).nonzero().flatten()
    return batch


def _batch(kind, samples, width_for):
    def pad(rows, value=0):
        table = np.full((len(rows), width_for(max(map(len, rows)))), value)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return torch.from_numpy(table)

    ids = pad([sample.ids for sample in samples])
    if kind == "gpt":
        return {"input_ids": ids, "labels": ids}  # the model shifts them
    batch = {"input_ids": ids, "attention_mask": pad([np.ones_like(sample.ids) for sample in samples])}
    if kind == "ul2":
        return batch | {"labels": pad([sample.fields["labels"] for sample in samples], IGNORE)}
    labels = np.full(ids.shape, IGNORE)
    for row, sample in zip(labels, samples, strict=True):
        row[sample.wanted[1:]] = sample.fields["labels"][1:]  # the first wanted row is the sentence head's
    return batch | {
        "token_type_ids": pad([sample.types for sample in samples]),
        "labels": torch.from_numpy(labels),
        "next_sentence_label": torch.tensor([sample.fields["sentence_label"][0] for sample in samples]),
    }


class StockLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


class TunedLoss(torch.nn.Module):
    """The stock loss, from the model's body and then its head."""

    def __init__(self, kind, model, compiled=False):
        super().__init__()
        self.kind, self.model = kind, model
        if kind == "bert":
            regions, self.score = [model.bert.embeddings, *model.bert.encoder.layer], self._score_bert
        elif kind == "gpt":
            regions, self.score = model.transformer.h, self._score_gpt
        else:
            regions, self.score = [*model.encoder.block, *model.decoder.block], self._score_t5
            if model.device.type == "cuda":
                for stack in (model.encoder, model.decoder):
                    stack.block[0].layer[0].SelfAttention.relative_attention_bias.register_forward_hook(_keys_innermost)
        if compiled:
            # raymega's limit. Past it, new shapes would run uncompiled, and flatter raymega.
            torch._dynamo.config.recompile_limit = 64
            torch._dynamo.config.fail_on_recompile_limit_hit = True
            # Block by block, as raymega does: all layers then share a graph, and it compiles in a fraction of the time.
            for region in regions:
                region.compile()
            self.score = torch.compile(self.score)

    def forward(self, batch):
        model, ids = self.model, batch["input_ids"]
        if self.kind == "gpt":
            return self.score(model.transformer(ids).last_hidden_state, batch["labels"])
        mask, labelled = batch["attention_mask"], batch["labelled"]
        labels = batch["labels"].flatten()[labelled]
        if self.kind == "bert":
            output = model.bert(ids, attention_mask=mask, token_type_ids=batch["token_type_ids"])
            hidden = output.last_hidden_state.flatten(0, 1)[labelled]
            return self.score(hidden, labels, output.pooler_output, batch["next_sentence_label"])
        memory = model.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        decoder_ids = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        output = model.decoder(input_ids=decoder_ids, encoder_hidden_states=memory, encoder_attention_mask=mask)
        return self.score(output.last_hidden_state.flatten(0, 1)[labelled], labels)

    def _score_bert(self, hidden, labels, pooled, sentence_labels):
        word_logits, sentence_logits = self.model.cls(hidden, pooled)
        return _cross_entropy(word_logits, labels) + _cross_entropy(sentence_logits, sentence_labels)

    def _score_gpt(self, hidden, ids):
        labels = F.pad(ids[:, 1:], (0, 1), value=IGNORE)
        return _cross_entropy(self.model.lm_head(hidden).flatten(0, 1), labels.flatten())

    def _score_t5(self, hidden, labels):
        return _cross_entropy(self.model.lm_head(hidden * self.model.config.d_model**-0.5), labels)


def _cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORE)


def _keys_innermost(module, args, bias):
    """Lay T5's [queries, keys, heads] bias out with the keys adjacent. CUDA's fused attention refuses any other."""
    return bias.permute(2, 0, 1).contiguous().permute(1, 2, 0)
