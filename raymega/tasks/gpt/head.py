"""Scoring the next token."""

from collections.abc import Mapping

from torch import Tensor

from raymega.config.architecture import Architecture
from raymega.model.head import Head, Scores
from raymega.model.inputs import Inputs
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import VocabParallelEmbedding
from raymega.model.loss import token_losses
from raymega.model.spec.heads import LanguageModelHeadSpec
from raymega.parallel.mesh import Group


class GptHead(Head):
    def __init__(self, arch: Architecture, tp_group: Group, kernels: Kernels) -> None:
        super().__init__(arch, tp_group, kernels)
        spec = LanguageModelHeadSpec.of(arch)
        self.tied = spec.tied
        self.words = VocabParallelEmbedding(spec.words, tp_group) if spec.words else None

    def forward(
        self, x: Tensor, words: VocabParallelEmbedding, inputs: Inputs, weights: Mapping[str, Tensor]
    ) -> Scores:
        labels = inputs.fields["labels"]
        objective, losses = token_losses(x, labels, self.words or words, None, weights["lm"], self.kernels)
        return Scores(objective, {"lm": losses.sum()})
