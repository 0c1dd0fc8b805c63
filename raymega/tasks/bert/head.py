"""Scoring masked tokens and the sentence pair."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from raymega.config.architecture import Architecture
from raymega.model.block import ACTIVATIONS
from raymega.model.inputs import Inputs
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import Linear, Norm, VocabParallelEmbedding
from raymega.model.loss import token_losses
from raymega.model.sizes import VOCAB_MULTIPLE
from raymega.model.transformer import Head, Scores
from raymega.parallel.mesh import Group
from raymega.parallel.spec import ParamSpec


class BertHead(Head):
    def __init__(self, model: Architecture, tensor: Group, kernels: Kernels, pairs: bool) -> None:
        super().__init__(model, tensor, kernels)
        hidden, std = model.hidden_size, model.init_std
        self.dense = Linear(hidden, hidden, tensor, std=std)
        # Megatron's head is exact beside blocks that use the tanh form, which no model in transformers can express.
        self.gelu = ACTIVATIONS["gelu_tanh" if model.activation == "gelu_tanh" else "gelu"]
        self.norm = Norm(model, tensor)
        self.tied = model.tied_head
        self.words = None if model.tied_head else VocabParallelEmbedding(model, tensor)
        self.bias = self.declare("bias", ParamSpec((model.vocab_size,), 0, VOCAB_MULTIPLE))
        self.pooler = Linear(hidden, hidden, tensor, std=std) if pairs else None
        self.sentence = Linear(hidden, 2, tensor, std=std) if pairs else None

    def features(self, x: Tensor) -> Tensor:
        """Return what the output matrix multiplies."""
        return self.norm(self.gelu(self.dense(x)))

    def forward(
        self, x: Tensor, words: VocabParallelEmbedding, inputs: Inputs, weights: Mapping[str, Tensor]
    ) -> Scores:
        features, labels = self.features(x), inputs.fields["labels"]
        objective, losses = token_losses(features, labels, self.words or words, self.bias, weights["lm"], self.kernels)
        if self.pooler is None or self.sentence is None:
            return Scores(objective, {"lm": losses.sum()})
        logits = self.sentence(torch.tanh(self.pooler(x.index_select(0, inputs.firsts))))
        sentence = F.cross_entropy(logits.to(losses.dtype), inputs.fields["sentence_label"], reduction="sum")
        return Scores(objective + weights["sentence"] * sentence, {"lm": losses.sum(), "sentence": sentence.detach()})
