"""What each pipeline stage holds on one rank: its parameters, and what its forward keeps. Imports no torch."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from raymega.config.architecture import Architecture
from raymega.config.schema import BertTask, Config, DenoisingTask, SquadTask, TaskConfig
from raymega.job.kernels import choose_attention, takes_flash
from raymega.model.sizes import CPU_CHUNK, GPU_CHUNK, QUERY_BLOCK, VOCAB_MULTIPLE
from raymega.model.stages import cut_stages, num_units
from raymega.weights.shapes import body_shapes, head_shapes
from raymega.weights.source import OUTPUT, WORDS, Shape

if TYPE_CHECKING:
    from raymega.model.kernels.choice import Kernels

_SPLIT = (".query.", ".key.", ".value.", ".gate.", ".up.", ".output.weight", ".down.weight", "relative_bias.")
_KEPT_BY_MLP = {"relu": 1, "gelu": 2, "gelu_tanh": 2, "reglu": 3, "swiglu": 4, "geglu": 4}  # tensors of its width


@dataclass(frozen=True)
class Lengths:
    """The rows of a full sample."""

    tokens: int
    decoder: int
    scored: int  # that the head reads

    @classmethod
    def of(cls, config: Config) -> "Lengths":
        """A decoder's length varies from sample to sample; this is about its mean."""
        task, tokens = config.task, config.data.seq_len
        if isinstance(task, BertTask):
            return cls(tokens, 0, 1 + min(task.max_predictions or tokens, max(1, round(task.mask_prob * tokens))))
        if isinstance(task, DenoisingTask):
            spans = task.mask_prob * (1 + 1 / task.mean_span)
            extreme = (task.mask_prob + task.extreme_mask_prob * (2 + 1 / task.mean_span)) / 3
            shares = (spans, 1 - task.prefix_mean, extreme)
            mix = task.mix if task.kind == "ul2" and any(task.mix) else (1, 0, 0)
            share = sum(a * b for a, b in zip(shares, mix, strict=True)) / sum(mix)
            decoder = min(tokens, math.ceil(share * tokens) + 1)
            return cls(tokens, decoder, decoder)
        return cls(tokens, 0, tokens)


@dataclass(frozen=True)
class Stage:
    """Parameters are counted in elements, after the tensor group has divided them; the rest in bytes for a sample."""

    units: range
    blocks: tuple[int, ...]  # the parameters of each
    root: int  # the other parameters
    words: int  # of those, the embedding matrix
    kept: float  # from forward to backward
    working: float  # more, during one block's backward
    carried: int  # tensors that it receives from the stage before, and passes to the next

    @property
    def parameters(self) -> int:
        return sum(self.blocks) + self.root


def all_shapes(task: TaskConfig, model: Architecture) -> dict[str, Shape]:
    heads = head_shapes(task, model).values()
    return body_shapes(model) | {name: shape for part in heads for name, shape in part.items()}


class Footprint:
    """`ranks[r]` is the stages of pipeline rank `r`. Sizes follow the kernels that `choose_kernels` picks."""

    def __init__(self, config: Config, model: Architecture, gpu: bool, kernels: "Kernels | None" = None) -> None:
        """`kernels` are those that passed their check, if that has been made."""
        self.config, self.model, self.gpu, self.lengths = config, model, gpu, Lengths.of(config)
        layout = config.layout
        self.compute = {"fp16": 2, "bf16": 2, "fp64": 8}.get(config.train.precision, 4)  # bytes of an activation
        self.master = max(4, self.compute)  # and of a weight
        self.attention, self.flash = choose_attention(config, gpu), takes_flash(config, model, gpu)
        if kernels is not None:
            self.attention, self.flash = kernels.attention, kernels.flash_attention
        self.row_parts = layout.tensor if layout.sequence_parallel else 1
        self.boundary = self.lengths.tokens * model.hidden_size * self.compute / self.row_parts
        self._counts = _local_counts(config.task, model, layout.tensor)
        stages = [self._stage(units) for units in cut_stages(config, model)]
        self.ranks = [stages[rank :: layout.pipeline] for rank in range(layout.pipeline)]

    def logits(self, samples: int) -> float:
        """Return the bytes that the loss holds at once."""
        if isinstance(self.config.task, SquadTask):
            return 0
        rows, hidden = samples * self.lengths.scored, self.model.hidden_size
        chunk = rows / math.ceil(rows / (GPU_CHUNK if self.gpu else CPU_CHUNK))
        # A GPU takes the vocabulary in one tile, so the logits, their exponentials and a gradient are all whole.
        whole = chunk + hidden * (self.compute < self.master) + (chunk + hidden) * self.gpu
        return whole * self._counts[WORDS] / hidden * self.compute

    def _stage(self, units: range) -> Stage:
        model, counts, depth, end = self.model, self._counts, self.model.num_layers, num_units(self.model) - 1
        layers = [unit - 1 for unit in units if 0 < unit < end]
        embeds, last = 0 in units or depth in layers, end in units
        tied = last and model.tied_head and not isinstance(self.config.task, SquadTask)
        words = counts[WORDS] * (embeds or tied)
        sizes = [self._block(layer) for layer in layers]
        row = model.hidden_size * self.compute
        kept = self.lengths.tokens * row * embeds + self.lengths.scored * row * 3 * last
        working = self.lengths.tokens * (2 * model.ffn_size * self.compute / self.config.layout.tensor + 3 * row)
        if self.attention == "triton" and model.positions == "relative":
            # The bias's gradient: two fp32 rows of distances for each head and each tile of 32 queries.
            heads, tokens = model.num_heads / self.config.layout.tensor, self.lengths.tokens
            working += tokens / 32 * heads * 2 * (2 * tokens) * 4
        if self.config.layout.recompute == "full":
            rows = sum(self.lengths.tokens if layer < depth else self.lengths.decoder for layer in layers)
            sizes, working = [rows * row / self.row_parts], working + max(sizes, default=0)
        edges = (units.start, units.stop)
        return Stage(
            units,
            blocks=tuple(counts["blocks" if layer < depth else "decoder_blocks"] for layer in layers),
            root=words + counts["embeddings"] * embeds + counts["head"] * last,
            words=words,
            kept=kept + sum(sizes),
            working=working,
            carried=sum(2 if 1 + depth < edge < end else 1 for edge in edges if 0 < edge <= end),
        )

    def _block(self, layer: int) -> float:
        """Return the bytes that a block keeps for a sample."""
        model, tokens, decoder = self.model, self.lengths.tokens, self.lengths.decoder
        if layer >= model.num_layers:
            attention = self._attention(decoder, decoder, causal=True) + self._attention(decoder, tokens, cross=True)
            return attention + decoder * (3 * self._branch() + self._mlp())
        narrows = layer == model.num_layers - 1 and isinstance(self.config.task, BertTask)
        queries = self.lengths.scored if narrows and model.positions != "relative" else tokens
        attention = self._attention(queries, tokens, model.causal)
        return attention + tokens * self._branch() + queries * (self._branch() + self._mlp())

    def _branch(self) -> float:
        """For a token: the norm's input and the dropout mask, then the layer's input, which is never divided."""
        norm = self.compute if self.gpu else self.master * (2 if self.model.norm == "rmsnorm" else 1)
        return self.model.hidden_size * ((norm + (self.model.dropout > 0)) / self.row_parts + self.compute)

    def _mlp(self) -> float:
        return _KEPT_BY_MLP[self.model.activation] * self.model.ffn_size * self.compute / self.config.layout.tensor

    def _attention(self, queries: int, keys: int, causal: bool = False, cross: bool = False) -> float:
        model, layout = self.model, self.config.layout
        heads = model.num_heads / layout.tensor
        biased = model.positions == "relative" and not cross
        if self.attention == "triton" or (self.flash and not biased and not model.attention_dropout):
            rows = 2 * (queries + keys * model.num_kv_heads / model.num_heads) * model.head_size * self.compute
            return heads * (rows + 2 * queries * self.master)  # with each query's log-sum and dropout key
        if self.attention == "padded":
            # Samples of unequal length cost a packed copy of the output, and a padding mask spreads the bias over them.
            mask = queries * keys * (biased and not causal)
            return heads * (((2 if model.causal else 3) * queries + 2 * keys) * model.head_size + mask) * self.compute
        rows = 2 * (queries + keys) * self.master + queries * self.compute * (self.compute < self.master)
        seen = min(keys, (keys + QUERY_BLOCK) / 2) if causal else keys
        weights = queries * seen * (self.master + (model.attention_dropout > 0)) * (layout.recompute != "selective")
        return heads * (rows * model.head_size + weights)


@lru_cache(maxsize=64)
def _local_counts(task: TaskConfig, model: Architecture, tensor: int) -> Counter[str]:
    """Return one rank's elements of the words, the other embeddings, the head, and a block of each stack."""
    counts, depths = Counter[str](), {"blocks": model.num_layers, "decoder_blocks": model.num_decoder_layers or 1}
    for name, shape in all_shapes(task, model).items():
        if name in (WORDS, OUTPUT, "head.bias"):
            size = -(-shape[0] // (tensor * VOCAB_MULTIPLE)) * VOCAB_MULTIPLE * math.prod(shape[1:])
        else:
            size = math.prod(shape) // (tensor if any(part in name for part in _SPLIT) else 1)
        first = name.partition(".")[0]
        counts[name if name == WORDS else first if first in (*depths, "embeddings") else "head"] += size
    for stack, depth in depths.items():
        counts[stack] //= depth
    return counts
