"""The whole network: embeddings, blocks and a task's head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from raymega.config.architecture import Architecture
from raymega.config.schema import Recompute
from raymega.keys import derive, fold
from raymega.model.attention import Context
from raymega.model.block import Block
from raymega.model.dropout import dropout
from raymega.model.inputs import Inputs, Kernels, Rows
from raymega.model.layers import Norm, Table, Vocabulary
from raymega.model.positions import RelativeBias
from raymega.parallel.collectives import enter
from raymega.parallel.mesh import Group
from raymega.parallel.spec import Layer


@dataclass(frozen=True)
class Scores:
    objective: Tensor  # the sum over terms of weight x summed loss; what `backward` starts from
    sums: dict[str, Tensor]  # the summed loss of each term
    predictions: Sequence[Any] = ()  # one for each sample, in plain Python, when gradients are off; see `Scorable`


class Head(Layer):
    """Scores the transformer's output. It must use all its parameters on every batch, even one with no targets."""

    def __init__(self, model: Architecture, tensor: Group, kernels: Kernels) -> None:
        super().__init__(tensor)
        self.kernels = kernels

    def forward(self, x: Tensor, words: Vocabulary, inputs: Inputs, weights: Mapping[str, Tensor]) -> Scores:
        """`x` holds the rows that the samples wanted, then a few that mean nothing.

        `weights` has the factor for each term's summed loss.
        """
        raise TypeError(f"{type(self).__name__} must define forward")


class Embeddings(nn.Module):
    def __init__(self, model: Architecture, tensor: Group, kernels: Kernels) -> None:
        super().__init__()
        self.rate, self.dtype = model.dropout, kernels.dtype
        hidden, std = model.hidden_size, model.init_std
        self.words = Vocabulary(model, tensor)
        self.positions = Table(model.max_positions or 0, hidden, tensor, std) if model.positions == "learned" else None
        self.types = Table(model.num_token_types, hidden, tensor, std) if model.num_token_types else None
        self.norm = Norm(model, tensor) if model.embedding_norm else None

    def forward(self, ids: Tensor, types: Tensor | None, rows: Rows) -> Tensor:
        x = self.words(ids)
        if self.positions is not None:
            x = x + self.positions(rows.positions)
        if self.types is not None:
            x = x + self.types(types)
        x = x.to(self.dtype)
        return dropout(x if self.norm is None else self.norm(x), self.rate, rows.noise, derive("embeddings"))


class Transformer(nn.Module):
    def __init__(self, model: Architecture, head: Head, tensor: Group, kernels: Kernels, recompute: Recompute) -> None:
        super().__init__()
        self.model, self.tensor = model, tensor
        relative, pre_norm = model.positions == "relative", model.norm_placement == "pre"
        self.embeddings = Embeddings(model, tensor, kernels)
        self.relative_bias = RelativeBias(model, tensor, model.causal) if relative else None
        self.blocks = nn.ModuleList(
            Block(model, tensor, recompute, opening=layer == 0 and not model.embedding_residual)
            for layer in range(model.num_layers)
        )
        self.norm = Norm(model, tensor) if pre_norm else None
        depth = model.num_decoder_layers or 0
        self.decoder_relative_bias = RelativeBias(model, tensor, causal=True) if relative and depth else None
        self.decoder_blocks = nn.ModuleList(Block(model, tensor, recompute, decoder=True) for _ in range(depth))
        self.decoder_norm = Norm(model, tensor) if pre_norm and depth else None
        self.head = head
        if kernels.compiled:
            _compile(self.all_blocks)

    @property
    def all_blocks(self) -> list[nn.Module]:
        return [*self.blocks, *self.decoder_blocks]

    def forward(self, inputs: Inputs, weights: Mapping[str, Tensor]) -> Scores:
        return self.head(self.encode(inputs), self.embeddings.words, inputs, weights)

    def encode(self, inputs: Inputs) -> Tensor:
        """Return what the head reads: the output at the wanted rows, or the decoder's."""
        x = self._first_stack(self.embeddings(inputs.ids, inputs.types, inputs.rows), inputs)
        if inputs.decoder_ids is not None:
            x = self._decoder(self.embeddings(inputs.decoder_ids, None, inputs.outputs), x, inputs)
        return x * self.model.hidden_size**-0.5 if self.model.scale_logits else x

    def _first_stack(self, x: Tensor, inputs: Inputs) -> Tensor:
        bias = None if self.relative_bias is None else self.relative_bias(inputs.rows.longest)
        # If no mask or bias depends on a query's position, the last block need not compute rows that nothing reads.
        narrow = inputs.wanted is not None and not self.model.causal and inputs.rows.documents is None and bias is None
        for layer, block in enumerate(self.blocks):
            rows = _at_layer(inputs.rows, layer)
            if narrow and layer == self.model.num_layers - 1:
                x = block(x, Context(rows, inputs.wanted, _at_layer(inputs.outputs, layer)))
            else:
                x = block(x, Context(rows, None, rows, bias))
        if not narrow and inputs.wanted is not None:
            x = x.index_select(0, inputs.wanted)
        return x if self.norm is None else self.norm(x)

    def _decoder(self, x: Tensor, memory: Tensor, inputs: Inputs) -> Tensor:
        bias = None if self.decoder_relative_bias is None else self.decoder_relative_bias(inputs.outputs.longest)
        memory = enter(memory, self.tensor)  # once, so that all layers' gradients share one reduction
        for layer, block in enumerate(self.decoder_blocks):
            rows = _at_layer(inputs.outputs, layer)
            x = block(x, Context(rows, None, rows, bias, memory, inputs.rows))
        return x if self.decoder_norm is None else self.decoder_norm(x)


def _compile(blocks: Sequence[nn.Module]) -> None:
    import torch._dynamo

    # Past the default of 8 variants (last or not, padded or not, evaluating...), blocks would run eagerly.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    for block in blocks:
        block.compile()


def _at_layer(rows: Rows, layer: int) -> Rows:
    """Give a layer its own keys here, so that one compiled block serves every layer."""
    if rows.keys is None or rows.noise is None:
        return rows
    site = derive("attention", layer)
    return replace(rows, keys=tuple(fold(key, site) for key in rows.keys), noise=rows.noise.at(layer))
