"""The network, or one stage of it: embeddings, blocks and a task's head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import register_dataclass

from raymega.config.architecture import Architecture
from raymega.config.schema import Recompute
from raymega.keys import derive, fold
from raymega.model.attention import Context
from raymega.model.block import Block
from raymega.model.dropout import Noise, dropout
from raymega.model.inputs import Inputs, Rows
from raymega.model.kernels.attend import prepare_bias
from raymega.model.kernels.choice import Kernels
from raymega.model.layers import Embedding, Norm, VocabParallelEmbedding
from raymega.model.positions import RelativeBias
from raymega.model.stages import num_units
from raymega.parallel.collectives import copy_to_tp, gather_from_sp
from raymega.parallel.mesh import Group
from raymega.parallel.spec import Layer

Activations = tuple[Tensor, ...]
_EMBEDDINGS_SITE = derive("embeddings")


@dataclass(frozen=True)
class Scores:
    objective: Tensor  # the sum over terms of weight x summed loss; what `backward` starts from
    sums: dict[str, Tensor]  # the summed loss of each term
    predictions: Sequence[Any] = ()  # one for each sample, in plain Python, when gradients are off; see `Scorable`


# FSDP hooks backward onto the tensors in a module's output, and in torch 2.11 it finds only those in a pytree.
register_dataclass(Scores)


class Head(Layer):
    """Scores the transformer's output. It must use all its parameters on every batch, even one with no targets."""

    tied = False  # whether it uses the `words` that `forward` is given; in a pipeline, only then are they there

    def __init__(self, model: Architecture, tensor: Group, kernels: Kernels) -> None:
        super().__init__(tensor)
        self.kernels = kernels

    def forward(
        self, x: Tensor, words: VocabParallelEmbedding, inputs: Inputs, weights: Mapping[str, Tensor]
    ) -> Scores:
        """`x` holds the rows that the samples wanted, then a few that mean nothing.

        `weights` has the factor for each term's summed loss.
        """
        raise TypeError(f"{type(self).__name__} must define forward")


class Embeddings(nn.Module):
    """Without `whole`, only the words, for a tied head in another stage."""

    def __init__(self, model: Architecture, tensor: Group, kernels: Kernels, whole: bool) -> None:
        super().__init__()
        self.rate, self.dtype, self.tensor = model.dropout, kernels.dtype, tensor
        hidden, std, learned = model.hidden_size, model.init_std, whole and model.positions == "learned"
        self.words = VocabParallelEmbedding(model, tensor)
        self.positions = Embedding(model.max_positions or 0, hidden, tensor, std) if learned else None
        self.types = Embedding(model.num_token_types, hidden, tensor, std) if whole and model.num_token_types else None
        self.norm = Norm(model, tensor) if whole and model.embedding_norm else None
        # The look-ups stay outside, since they add their gradients in place.
        self.combine = torch.compile(Embeddings._combine) if kernels.compiled else Embeddings._combine

    def forward(self, ids: Tensor, types: Tensor | None, rows: Rows) -> Tensor:
        parts = [self.words(ids)]
        if self.positions is not None:
            parts.append(self.positions(self.tensor.part(rows.positions)))
        if self.types is not None:
            parts.append(self.types(self.tensor.part(ids.new_zeros(ids.shape) if types is None else types)))
        return self.combine(self, parts, rows.noise)

    def _combine(self, parts: list[Tensor], noise: Noise | None) -> Tensor:
        x = sum(parts[1:], parts[0]).to(self.dtype)
        return dropout(x if self.norm is None else self.norm(x), self.rate, noise, _EMBEDDINGS_SITE)


class Transformer(nn.Module):
    """A run of the model's units, as `config.stages` numbers them; by default, all. Names do not depend on the cut."""

    def __init__(
        self,
        model: Architecture,
        head: Head,
        tensor: Group,
        kernels: Kernels,
        recompute: Recompute,
        units: range | None = None,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.model, self.tensor, self.units = model, tensor, (units := units or range(num_units(model)))
        depth, decoder_depth, last = model.num_layers, model.num_decoder_layers or 0, num_units(model) - 1 in units
        layers = [layer for layer in range(depth) if 1 + layer in units]
        decoder_layers = [layer for layer in range(decoder_depth) if 1 + depth + layer in units]
        relative, pre_norm = model.positions == "relative", model.norm_placement == "pre"
        embeds = 0 in units or 0 in decoder_layers
        self.embeddings = Embeddings(model, tensor, kernels, embeds) if embeds or (last and head.tied) else None
        self.relative_bias = RelativeBias(model, tensor, model.causal) if relative and layers else None
        block = partial(Block, model, tensor, kernels, recompute)
        self.blocks = nn.ModuleDict({str(n): block(opening=n == 0 and not model.embedding_residual) for n in layers})
        self.norm = Norm(model, tensor) if pre_norm and 1 + depth in units else None
        self.decoder_relative_bias = RelativeBias(model, tensor, causal=True) if relative and decoder_layers else None
        self.decoder_blocks = nn.ModuleDict({str(n): block(decoder=True) for n in decoder_layers})
        self.decoder_norm = Norm(model, tensor) if pre_norm and decoder_depth and last else None
        self.head = head if last else None
        if kernels.compiled:
            _compile(self.all_blocks)

    @property
    def all_blocks(self) -> list[nn.Module]:
        return [*self.blocks.values(), *self.decoder_blocks.values()]

    @property
    def num_carried(self) -> int:
        """How many tensors the stage before passes on: one, and inside the decoder also the encoder's output."""
        first = self.units.start
        return 0 if first == 0 else 2 if 1 + self.model.num_layers < first < num_units(self.model) - 1 else 1

    def carried_rows(self, inputs: Inputs) -> list[int]:
        """Return how many rows each of those tensors has, on this rank."""
        parts = self.tensor.size if self.tensor.splits_rows else 1
        past = self.units.start - 1 - self.model.num_layers  # units of the decoder that lie behind
        first = inputs.outputs if past > 0 or (past == 0 and self._narrows(inputs)) else inputs.rows
        return [len(rows.positions) // parts for rows in (first, inputs.rows)][: self.num_carried]

    def forward(self, inputs: Inputs, weights: Mapping[str, Tensor], carry: Activations = ()) -> Scores | Activations:
        """`carry` is what the stage before returned, with any padding after it."""
        carry = self._advance(inputs, carry)
        if self.head is None:
            return carry
        return self.head(carry[0], self.embeddings.words if self.embeddings else None, inputs, weights)

    def encode(self, inputs: Inputs) -> Tensor:
        """Return what the head of a whole model reads: the output at the wanted rows, or the decoder's."""
        return self._advance(inputs, ())[0]

    def _advance(self, inputs: Inputs, carry: Activations) -> Activations:
        x, *memory = [part[:rows] for part, rows in zip(carry, self.carried_rows(inputs), strict=True)] or [
            self._embed(inputs.ids, inputs.types, inputs.rows)
        ]
        x = self._first_stack(x, inputs)
        x = x if self.norm is None else self.norm(x)
        if "0" in self.decoder_blocks:
            x, memory = self._embed(inputs.decoder_ids, None, inputs.outputs), [x]
        if self.decoder_blocks:
            x = self._decoder(x, memory[0], inputs)
        if self.head is None:
            return (x, *memory) if self.units.stop < num_units(self.model) - 1 else (x,)
        x = gather_from_sp(x if self.decoder_norm is None else self.decoder_norm(x), self.tensor)
        if inputs.wanted is not None and not self._narrows(inputs):
            x = x.index_select(0, inputs.wanted)
        return (x * self.model.hidden_size**-0.5 if self.model.scale_logits else x,)

    def _embed(self, ids: Tensor | None, types: Tensor | None, rows: Rows) -> Tensor:
        assert self.embeddings is not None
        return self.embeddings(ids, types, rows)

    def _narrows(self, inputs: Inputs) -> bool:
        """If no mask or bias depends on a query's position, the last block need not compute rows that nothing reads."""
        model = self.model
        return inputs.wanted is not None and not (
            model.causal or model.relative_buckets or inputs.rows.documents is not None
        )

    def _first_stack(self, x: Tensor, inputs: Inputs) -> Tensor:
        bias = self._bias(self.relative_bias, inputs.rows)
        for name, block in self.blocks.items():
            rows = self._at_layer(inputs.rows, layer := int(name))
            if layer == self.model.num_layers - 1 and self._narrows(inputs):
                x = block(x, Context(rows, inputs.wanted, self._at_layer(inputs.outputs, layer)))
            else:
                x = block(x, Context(rows, None, rows, bias))
        return x

    def _decoder(self, x: Tensor, memory: Tensor, inputs: Inputs) -> Tensor:
        bias = self._bias(self.decoder_relative_bias, inputs.outputs)
        memory = copy_to_tp(memory, self.tensor)  # once, so that all layers' gradients share one reduction
        memory_rows = self._at_layer(inputs.rows, 0)  # cross-attention takes its masks from the queries' keys
        for name, block in self.decoder_blocks.items():
            rows = self._at_layer(inputs.outputs, int(name))
            x = block(x, Context(rows, None, rows, bias, memory, memory_rows))
        return x

    def _bias(self, table: RelativeBias | None, rows: Rows) -> Tensor | None:
        return None if table is None else prepare_bias(table(rows.longest), self.kernels)

    def _at_layer(self, rows: Rows, layer: int) -> Rows:
        """Give a layer its own keys here, so that one compiled block serves every layer."""
        if rows.keys is None or rows.noise is None:
            return rows
        rows, site = replace(rows, noise=rows.noise.at_layer(layer)), derive("attention", layer)
        if self.kernels.fused_attention:
            return replace(rows, offsets=(), keys=None)  # unused, and a block that is recomputed would compile for each
        return replace(rows, keys=tuple(fold(key, site) for key in rows.keys or ()))


def _compile(blocks: Sequence[nn.Module]) -> None:
    import torch._dynamo

    # Past the default of 8 variants (last or not, padded or not, evaluating...), blocks would run eagerly.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    for block in blocks:
        block.compile()
