"""The useful arithmetic in a micro-batch."""

from raymega.config.architecture import Architecture
from raymega.data.batch import MicroBatch


def useful_flops(model: Architecture, batch: MicroBatch) -> float:
    """Matrix-product FLOPs of forward and backward.

    Padding, recomputation, logits that nothing scores, rows of the last block that nothing reads, and the masked
    half of causal attention count for nothing.
    """
    if batch.filler:
        return 0.0
    hidden, width = model.hidden_size, model.num_heads * model.head_size
    per_key = 2 * hidden * model.num_kv_heads * model.head_size
    per_query = 2 * hidden * width + (3 if model.gated else 2) * hidden * model.ffn_size
    keys = batch.stream.lengths.astype(float)
    last = keys if batch.wanted_lengths is None or model.causal else batch.wanted_lengths
    queries = (model.num_layers - 1) * keys + last  # summed over layers
    seen = (keys + 1) / 2 if model.causal else keys
    blocks = model.num_layers * keys * per_key + queries * (per_query + 2 * width * seen)
    return 6.0 * (float(blocks.sum()) + batch.counts.get("lm", 0) * hidden * model.vocab_size)
