"""Decode with a table of each token's bytes, which is ten times as fast as the tokenizer.

Every sampled token is decoded between sampling and the update. A large step has 30 million, and the learners wait.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers.decoders import ByteLevel

from headway.types import Ids

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]  # bytes that stand for themselves in a token
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_TRIAL_TOKENS = 4096


class ByteTable:
    """The bytes of every token of a byte-level tokenizer, such as those of GPT-2, Llama 3 and Qwen."""

    def __init__(self, tokenizer: Any) -> None:
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        pieces = [b""] * (max(vocabulary.values()) + 2)  # the last stands for every id that the tokenizer lacks
        for token, number in vocabulary.items():
            pieces[number] = _bytes_of(token)
        self._pieces = pa.array(pieces, pa.binary())
        self._is_special = np.zeros(len(pieces), np.bool_)
        for number, added in tokenizer.backend_tokenizer.get_added_tokens_decoder().items():
            self._is_special[number] = added.special

    @classmethod
    def of(cls, tokenizer: Any) -> ByteTable | None:
        """Return a tokenizer's table, or None unless that decodes a trial just as the tokenizer does."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if not isinstance(getattr(backend, "decoder", None), ByteLevel):
            return None
        table = cls(tokenizer)
        trial = np.random.default_rng(0).integers(0, len(tokenizer), _TRIAL_TOKENS, dtype=np.int32)
        trial = np.concatenate([trial, np.array(list(tokenizer.added_tokens_decoder), np.int32)])
        for special in (True, False):
            own = tokenizer.decode(trial.tolist(), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
            if table.decode(trial, special_tokens=special) != own:
                return None
        return table

    def has_special(self, ids: Ids) -> bool:
        return bool(self._is_special.take(ids, mode="clip").any())

    def decode(self, ids: Ids, *, special_tokens: bool) -> str:
        ids = np.minimum(ids, len(self._pieces) - 1)
        if not special_tokens:
            ids = ids[~self._is_special[ids]]
        return str(self._pieces.take(ids).buffers()[2] or b"", "utf-8", "replace")


def _bytes_of(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # an added token, which is plain text
        return token.encode()
