"""Scoring the next token."""

from collections.abc import Mapping

from torch import Tensor

from raymega.config.architecture import Architecture
from raymega.model.inputs import Inputs
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import VocabParallelEmbedding
from raymega.model.loss import token_losses
from raymega.model.transformer import Head, Scores
from raymega.parallel.mesh import Group


class GptHead(Head):
    def __init__(self, model: Architecture, tensor: Group, kernels: Kernels) -> None:
        super().__init__(model, tensor, kernels)
        self.tied = model.tied_head
        self.words = None if model.tied_head else VocabParallelEmbedding(model, tensor)

    def forward(
        self, x: Tensor, words: VocabParallelEmbedding, inputs: Inputs, weights: Mapping[str, Tensor]
    ) -> Scores:
        labels = inputs.fields["labels"]
        objective, losses = token_losses(x, labels, self.words or words, None, weights["lm"], self.kernels)
        return Scores(objective, {"lm": losses.sum()})
