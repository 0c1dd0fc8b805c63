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
    last = (
        keys if batch.wanted_lengths is None or model.causal or model.positions == "relative" else batch.wanted_lengths
    )
    queries = (model.num_layers - 1) * keys + last  # summed over layers
    seen = (keys + 1) / 2 if model.causal else keys
    blocks = model.num_layers * keys * per_key + queries * (per_query + 2 * width * seen)
    if batch.decoder is not None:
        targets = batch.decoder.lengths.astype(float)
        per_target = per_key + per_query + 2 * hidden * width + 2 * width * ((targets + 1) / 2 + keys)
        blocks += (model.num_decoder_layers or 0) * (targets * per_target + keys * per_key)
    return 6.0 * (float(blocks.sum()) + batch.counts.get("lm", 0) * hidden * model.vocab_size)
