"""Scoring the decoder's tokens, in all and for each denoiser."""

from collections.abc import Mapping

from torch import Tensor

from raymega.model.head import Scores
from raymega.model.inputs import Inputs
from raymega.model.layers import VocabParallelEmbedding
from raymega.model.loss import token_losses
from raymega.tasks.gpt.head import GptHead


class DenoisingHead(GptHead):
    def forward(
        self, x: Tensor, words: VocabParallelEmbedding, inputs: Inputs, weights: Mapping[str, Tensor]
    ) -> Scores:
        labels = inputs.fields["labels"]
        objective, losses = token_losses(x, labels, self.words or words, None, weights["lm"], self.kernels)
        sums = {"lm": losses.sum()}
        for number, part in enumerate(term for term in weights if term != "lm"):
            sums[part] = (losses * (inputs.fields["denoiser"] == number)).sum()
        return Scores(objective, sums)
