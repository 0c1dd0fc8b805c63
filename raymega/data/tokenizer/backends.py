"""The two libraries that run a tokenizer: Hugging Face's `tokenizers` and SentencePiece."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from raymega.data.tokenizer.base import SPACE_MARK, Tokenizer, joins_word, marked_piece_joins_word


class FastTokenizer(Tokenizer):
    """Anything that a `tokenizer.json` can describe."""

    def __init__(self, backend: tokenizers.Tokenizer, declared: Mapping[str, str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None  # the same text must always give the same ids
        vocabulary = backend.get_vocab()
        tokens = [""] * (max(vocabulary.values(), default=-1) + 1)
        for token, index in vocabulary.items():
            tokens[index] = token
        unknown = getattr(backend.model, "unk_token", None)
        reserved = [index for index, added in backend.get_added_tokens_decoder().items() if added.special]
        super().__init__(tokens, {**declared, "unk": unknown} if unknown else declared, reserved)
        backend.add_special_tokens([tokens[index] for index in sorted(self.special_ids - set(reserved))])
        backend.encode_special_tokens = True
        self._backend = backend
        self._declared = dict(declared)
        self._piece_prefix: str | None = getattr(backend.model, "continuing_subword_prefix", None)
        self._marks_spaces = sum(token.startswith(SPACE_MARK) for token in tokens) > len(tokens) // 100
        # A Unigram model finds special tokens in text like any other entry, so those are spelled out afterwards.
        unigram = isinstance(backend.model, tokenizers.models.Unigram)
        self._findable = self.special_ids - {self.special("unk")} if unigram else frozenset()
        self.keeps_spaces = not self._piece_prefix and not self._marks_spaces and "\u0120" in vocabulary

    def __reduce__(self) -> tuple[Any, ...]:
        return FastTokenizer, (self._backend, self._declared)  # the library's pickle omits `encode_special_tokens`

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        batch = [encoding.ids for encoding in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]
        if not self._findable:
            return batch
        return [ids if self._findable.isdisjoint(ids) else self._spell_out(ids) for ids in batch]

    def _spell_out(self, ids: list[int]) -> list[int]:
        """Replace each special token by the ids of its spelling, which is cut in two so that it is not found again."""
        spelled = []
        for index in ids:
            if index in self._findable:
                token = self.token(index)
                for part in (token[:1], token[1:]):
                    spelled += [piece.id for piece in self._backend.model.tokenize(part)]
            else:
                spelled.append(index)
        return spelled

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [(encoding.ids, encoding.offsets) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(index) for index in ids], skip_special_tokens=False)

    def _appending(self, specials: list[str]) -> Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(specials)
        return FastTokenizer(backend, self._declared)

    def _continues(self, token: str) -> bool:
        if self._piece_prefix:
            return token.startswith(self._piece_prefix) and token != self._piece_prefix
        if self.keeps_spaces:
            return joins_word(tokenizers.decoders.ByteLevel().decode([token]))
        return self._marks_spaces and marked_piece_joins_word(token)

    def _save_model(self, folder: Path) -> dict[str, Any]:
        text = self._backend.to_str()
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        if json.loads(text)["model"]["type"] == "WordPiece":
            config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        return config


class SentencePieceTokenizer(Tokenizer):
    """A `.model` file, run by its own library because conversions differ from it in corner cases."""

    def __init__(self, model: bytes, declared: Mapping[str, str]) -> None:
        import sentencepiece

        self._model = model
        self._declared = dict(declared)
        self._backend = backend = sentencepiece.SentencePieceProcessor(model_proto=model)
        tokens = [backend.id_to_piece(index) for index in range(backend.get_piece_size())]
        roles = {"pad": backend.pad_id(), "unk": backend.unk_id(), "bos": backend.bos_id(), "eos": backend.eos_id()}
        own = {role: tokens[index] for role, index in roles.items() if index >= 0}
        super().__init__(tokens, {**own, **declared}, filter(backend.is_control, range(len(tokens))))

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePieceTokenizer, (self._model, self._declared)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._backend.encode(text) for text in texts]  # a list would start a thread for every core

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        encodings = (self._backend.encode(text, return_type="offset_mapping") for text in texts)
        return [(encoding["ids"], encoding["offsets"]) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        runs = groupby(map(int, ids), self.special_ids.__contains__)  # the library would drop control tokens
        return " ".join(
            " ".join(map(self.token, run)) if special else self._backend.decode(list(run)) for special, run in runs
        )

    def _appending(self, specials: list[str]) -> Tokenizer:
        return SentencePieceTokenizer(self._model + b"".join(map(_control_piece, specials)), self._declared)

    def _continues(self, token: str) -> bool:
        return marked_piece_joins_word(token)

    def _save_model(self, folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.model").write_bytes(self._model)
        config: dict[str, Any] = {"tokenizer_class": "SentencePieceBackend"}
        if others := sorted(self.special_ids - set(self._roles.values())):
            config["additional_special_tokens"] = [self.token(index) for index in others]
        return config


def _control_piece(token: str) -> bytes:
    """Encode a model that has one short control piece. Protocol buffers that are joined add up their lists."""
    text = token.encode()
    piece = b"\x0a" + bytes([len(text)]) + text + b"\x18\x03"  # field 1: the text; field 3: the type
    assert len(piece) < 128  # so that each length takes one byte
    return b"\x0a" + bytes([len(piece)]) + piece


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
