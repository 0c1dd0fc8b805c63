"""A head of the user's own may divide its layers over the tensor-parallel group."""

import pytest
import torch

from raymega.parallel.mesh import Group
from raymega.toolkit import ConfigError, Gpt, Head, Linear, Scores
from tests.gradients import assert_same_step, gradients
from tests.tiny import tiny_job


class SplitHead(Head):
    def __init__(self, model, tensor, kernels):
        super().__init__(model, tensor, kernels)
        self.up = Linear(model.hidden_size, 12, tensor, std=0.3, split="out")
        self.down = Linear(12, 3, tensor, std=0.3, split="in")

    def forward(self, x, words, inputs, weights):
        loss = self.down(torch.sigmoid(self.up(x)))[: inputs.outputs.offsets[-1]].square().sum()
        return Scores(weights["lm"] * loss, {"lm": loss.detach()})


class SplitGpt(Gpt):
    def head(self, model, tensor, kernels):
        return SplitHead(model, tensor, kernels)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_split_layers_give_the_gradients_of_one_process(corpus, sequence_parallel):
    split = tiny_job(corpus, "gpt", task=SplitGpt(), layout={"tensor": 2, "sequence_parallel": sequence_parallel})
    assert_same_step(gradients(tiny_job(corpus, "gpt", task=SplitGpt())), gradients(split, 2), 1e-12)


def test_a_side_that_the_group_does_not_divide_is_refused():
    with pytest.raises(ConfigError, match=r"layout\.tensor=2 does not divide"):
        Linear(4, 3, Group(size=2), std=0.1, split="out")
