"""What raymega needs of a tokenizer, whichever library runs it."""

import hashlib
import json
import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Role = Literal["pad", "unk", "cls", "sep", "mask", "bos", "eos", "eod"]

# The usual spellings, for tokenizers that do not say which token plays which role.
USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
}
SPACE_MARK = "\u2581"


class Tokenizer(ABC):
    """Text to ids and back. Picklable."""

    #: True where a leading space changes the ids, as in byte-level BPE.
    keeps_spaces = False

    def __init__(self, tokens: list[str], declared: Mapping[str, str], reserved: Iterable[int]) -> None:
        """`tokens` is in id order, `declared` maps roles to tokens, and `reserved` holds other special ids."""
        self._tokens = tokens
        self._ids = ids = {token: index for index, token in enumerate(tokens) if token}
        self._roles: dict[str, int] = {}
        for role, usual in USUAL_NAMES.items():
            if found := [ids[name] for name in (declared.get(role, ""), *usual) if name in ids]:
                self._roles[role] = found[0]
        if self._roles.get("unk") == self._roles.get("eos"):  # GPT-2 declares this, though no text is unknown to it
            self._roles.pop("unk", None)
        self.vocab_size = len(tokens)
        self.special_ids = frozenset(self._roles.values()) | frozenset(reserved)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what each id means: equal for one vocabulary, from whatever files it was loaded."""
        return hashlib.sha256(json.dumps(self._tokens).encode()).hexdigest()[:32]

    def special(self, role: Role) -> int | None:
        """Return the id that plays `role`, if any. As in Megatron, documents end with the end-of-sequence token."""
        return self._roles.get("eos" if role == "eod" else role)

    def token(self, index: int) -> str:
        """Return an entry as the vocabulary spells it."""
        return self._tokens[index]

    def find(self, token: str) -> int | None:
        """Return the id of an entry, if there is one."""
        return self._ids.get(token)

    def with_specials(self, tokens: Iterable[str]) -> "Tokenizer":
        """Return a tokenizer that also has these special tokens. Those that are new come last, in order."""
        missing = [token for token in dict.fromkeys(tokens) if token not in self._ids]
        return self._appending(missing) if missing else self

    def extends(self, other: "Tokenizer") -> bool:
        """Tell whether this is `other`, but for any special tokens appended to it."""
        appended = range(other.vocab_size, self.vocab_size)
        return self._tokens[: other.vocab_size] == other._tokens and self.special_ids.issuperset(appended)

    def continues_word(self) -> NDArray[np.bool_]:
        """Tell for each id whether it belongs to the same word as the token before it."""
        continues = np.array([self._continues(token) for token in self._tokens], bool)
        continues[list(self.special_ids)] = False
        return continues

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `load_tokenizer` and transformers' `AutoTokenizer` both read."""
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        config = self._save_model(path) | {f"{role}_token": self._tokens[i] for role, i in self._roles.items()}
        (path / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode whole texts, adding nothing. A special token spelled out in a text is ordinary text."""

    @abstractmethod
    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Like `encode_batch`, with the characters `[start, stop)` of the text that each token stands for."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, special tokens included."""

    @abstractmethod
    def _appending(self, specials: list[str]) -> "Tokenizer": ...

    @abstractmethod
    def _continues(self, token: str) -> bool: ...

    @abstractmethod
    def _save_model(self, folder: Path) -> dict[str, Any]:
        """Write the vocabulary, and return the settings that transformers needs to read it."""


def joins_word(piece: str) -> bool:
    """Tell whether decoded text carries on a word. As in BERT, punctuation and ideographs stand alone."""
    if not piece:
        return False
    if piece[0] == "\ufffd":  # part of a character's bytes
        return True
    return unicodedata.category(piece[0])[0] in "LMN" and unicodedata.east_asian_width(piece[0]) != "W"


def marked_piece_joins_word(piece: str) -> bool:
    """`joins_word` for vocabularies that write a space as U+2581 and a raw byte as `<0xAB>`."""
    if len(piece) == 6 and piece.startswith("<0x"):
        return piece[3] in "89AB"  # UTF-8 continuation bytes
    return joins_word(piece)
