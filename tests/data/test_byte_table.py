"""Long replies are decoded from a table, which must give the tokenizer's own text."""

import functools

import numpy as np
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from headway.data.byte_table import ByteTable


@functools.cache
def byte_level():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["Żółć gęślą jaźń, 你好世界 🙂🙂 and plain words"] * 9, 300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<|end|>")
    tokenizer.add_tokens(["<think>", "  ", "é!"])
    tokenizer.add_tokens([tokenizers.AddedToken("<tool▁call>", special=True)], special_tokens=True)
    return tokenizer, ByteTable.of(tokenizer)


@given(st.lists(st.integers(0, 320) | st.integers(290, 306), max_size=40), st.booleans())
def test_any_ids_give_the_tokenizers_text(ids, special):
    """They hold broken characters, added and special tokens, and ids past the vocabulary."""
    tokenizer, table = byte_level()
    expected = tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
    assert table.decode(np.array(ids, np.int32), special_tokens=special) == expected


def test_a_tokenizer_that_decodes_in_its_own_way_gets_no_table():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _decode(self, *arguments, **options):
            return super()._decode(*arguments, **options).upper()

    assert ByteTable.of(Shouting(tokenizer_object=byte_level()[0].backend_tokenizer)) is None


@given(st.lists(st.integers(0, 320), max_size=40))
def test_it_knows_when_one_text_serves_with_and_without_special_tokens(ids):
    _, table = byte_level()
    ids = np.array(ids, np.int32)
    differ = table.decode(ids, special_tokens=True) != table.decode(ids, special_tokens=False)
    assert table.has_special(ids) == differ
