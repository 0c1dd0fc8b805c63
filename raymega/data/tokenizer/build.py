"""The standard BERT and GPT-2 pipelines around a bare vocabulary."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors


def wordpiece(
    vocabulary: dict[str, int], *, lowercase: bool, strip_accents: bool | None, unknown: str = "[UNK]"
) -> tokenizers.Tokenizer:
    """BERT's pipeline. With `strip_accents=None`, accents go when the case does."""
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    if "[CLS]" in vocabulary and "[SEP]" in vocabulary:  # for those who use the saved tokenizer elsewhere
        backend.post_processor = processors.BertProcessing(
            ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
        )
    return backend


def byte_level_bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """GPT-2's pipeline."""
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend
