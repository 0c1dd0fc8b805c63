"""Sizes that the kernels work in, and that the memory estimate must agree with. Imports no torch."""

VOCAB_MULTIPLE = 64  # rows on each rank; GPUs multiply unaligned matrices slowly
QUERY_BLOCK = 128  # of keyed attention. It is part of the masks' definition: changing it changes every run
CPU_CHUNK = 512  # tokens whose logits exist at once
GPU_CHUNK = 8192
CPU_TILE = 1024  # vocabulary rows in a tile of logits, which should stay in the cache
LARGEST_TILE = 128  # rows on either side of a tile of Triton's attention, which reads its small tables that far
LARGEST_HEAD = 256  # that Triton's and torch's flash attention take
