"""Whatever a head does with the results of `token_losses`, it gets the true gradient or an error."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import raymega
from raymega.engine.engine import Engine
from raymega.parallel.mesh import Mesh
from raymega.tasks.gpt.head import GptHead
from raymega.toolkit import Gpt, Scores, token_losses
from tests.gradients import assert_same_step, gradients
from tests.ranks import train_on_ranks
from tests.tiny import column, tiny_config, tiny_job

# Each takes the loss function, the head's input and the term's weight.
SOUND = {
    "a factor in the weight": lambda loss, x, w: loss(x, 0.1 * w)[0],
    "two calls": lambda loss, x, w: loss(x, w)[0] + loss(2 * x, w / 3)[0],
    "factors that cancel": lambda loss, x, w: (loss(x, w)[0] * 49).sum() / 49,
    "two halves": lambda loss, x, w: (once := loss(x, w)[0]) / 2 + once / 2,
    "a learned weight": lambda loss, x, w: loss(x, w * x[0, 0].exp())[0],
    "a detached input": lambda loss, x, w: loss(x.detach(), w)[0] + w * x.sum(),
    "a call to report": lambda loss, x, w: loss(x, w)[0] + torch.no_grad()(loss)(x, w)[0],
}
WRONG = {
    "scaled": lambda loss, x, w: 0.1 * loss(x, w)[0],
    "squared": lambda loss, x, w: loss(x, w)[0] ** 2,
    "twice": lambda loss, x, w: (once := loss(x, w)[0]) + once,
    "dropped": lambda loss, x, w: [loss(x, w), w * x.sum()][1],
    "detached": lambda loss, x, w: loss(x, w)[0].detach(),
    "each token's in its place": lambda loss, x, w: w * loss(x, w)[1].sum() + 0 * x.sum(),
}


class OwnHead(GptHead):
    def forward(self, x, words, inputs, weights):
        labels = inputs.fields["labels"]

        def fused(x, weight):
            return token_losses(x, labels, words, None, weight, self.kernels)

        def plain(x, weight):
            logits = F.linear(x, words.weight)[: len(labels), : words.num_real]
            losses = F.cross_entropy(logits, labels.long(), ignore_index=-1, reduction="none")
            return weight * losses.sum(), losses

        objective = (SOUND | WRONG)[self.task.use](plain if self.task.plain else fused, x, weights["lm"])
        return Scores(objective, {"lm": x.new_ones((), dtype=torch.float64)})


@dataclass(frozen=True)
class Using(Gpt):
    use: str
    plain: bool = False

    def head(self, model, tensor, kernels):
        head = OwnHead(model, tensor, kernels)
        head.task = self
        return head


@pytest.mark.parametrize("use", SOUND)
def test_a_sound_use_has_the_gradient_of_torch(corpus, use):
    fused, plain = (tiny_job(corpus, "gpt", task=Using(use, plain), layout__micro_batch=3) for plain in (False, True))
    assert_same_step(gradients(fused), gradients(plain), 1e-10)


@pytest.mark.parametrize("use", WRONG)
def test_any_other_is_refused(corpus, use):
    with pytest.raises(raymega.UserError, match="the task's head"):
        gradients(tiny_job(corpus, "gpt", task=Using(use)))


@pytest.mark.parametrize(
    ("use", "size", "settings"),
    [
        ("scaled", 2, {"layout__pipeline": 2, "layout__micro_batch": 2}),
        ("dropped", 2, {"train__global_batch": 1}),
        ("twice", 1, {"train__precision": "fp16"}),
    ],
)
def test_it_is_refused_before_the_first_update_on_any_layout(corpus, tmp_path, use, size, settings):
    with pytest.raises(raymega.UserError, match="`weight` argument"):
        train_on_ranks(size, tiny_config(corpus, "gpt", tmp_path, **settings), task=Using(use))
    assert column(tmp_path) == []


def test_it_is_refused_outside_a_step_and_so_is_a_computed_bias(corpus):
    engine = Engine(tiny_job(corpus, "gpt"), Mesh())
    words, x = engine.model.embeddings.words, torch.ones(3, 32, dtype=torch.float64, requires_grad=True)
    bias = torch.zeros(len(words.weight), dtype=torch.float64, requires_grad=True)

    def objective(bias):
        return token_losses(x, torch.arange(3), words, bias, torch.tensor(1.0), engine.kernels)[0]

    objective(bias).backward()
    with pytest.raises(raymega.UserError, match="`weight` argument"):
        (0.1 * objective(bias)).backward()
    with pytest.raises(raymega.UserError, match="must be a parameter"):
        objective(2 * bias)
