"""The interface of attention for decoding, over a paged KV cache, and its version in plain torch.

A layer's cache is keys and values of [pages, key heads, page size, width]. What has not been written may hold anything,
NaN included.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from headway.models.attention import AttentionSpec, KeysValues

GATHERED_ELEMENTS = 1 << 26  # of keys, at once


@dataclass(frozen=True, slots=True, kw_only=True)
class PagedBatch:
    """Where the rows of one decoding pass lie in the cache."""

    page_table: Tensor  # int32 [rows, pages]
    lengths: Tensor  # int64 [rows]: tokens to attend to, the new one included
    write_pages: Tensor  # int64 [rows]: where the new token goes
    write_offsets: Tensor  # int64 [rows]


class DecodeKernel(Protocol):
    """One layer's attention in a decoding pass, in which each row has one new token."""

    def __call__(
        self, query: Tensor, new: KeysValues, cache: KeysValues, batch: PagedBatch, spec: AttentionSpec
    ) -> Tensor:
        """Cache each row's new key and value, and attend. The query, these and the result are [rows, heads, width]."""


def write(cache: KeysValues, pages: Tensor, offsets: Tensor, new: KeysValues) -> None:
    """Put keys and values of [tokens, key heads, width] into the cache."""
    for buffer, tensor in zip(cache, new, strict=True):
        buffer[pages, :, offsets] = tensor


def attend(query: Tensor, new: KeysValues, cache: KeysValues, batch: PagedBatch, spec: AttentionSpec) -> Tensor:
    """The DecodeKernel in plain torch. It copies each row's pages out of the cache, a few rows at a time."""
    write(cache, batch.write_pages, batch.write_offsets, new)
    elements_per_row = batch.page_table.shape[1] * cache[0][0].numel()
    rows = max(1, GATHERED_ELEMENTS // elements_per_row)
    parts = zip(query.split(rows), batch.page_table.split(rows), batch.lengths.split(rows), strict=True)
    with torch.autocast(query.device.type, enabled=False):
        return torch.cat([_attend_rows(*part, cache, spec) for part in parts])


def _attend_rows(query: Tensor, page_table: Tensor, lengths: Tensor, cache: KeysValues, spec: AttentionSpec) -> Tensor:
    """Return [rows, heads, width]. query: the same. page_table: [rows, pages]. lengths: [rows]."""
    rows, heads, width = query.shape
    key_heads = cache[0].shape[1]
    blocks = page_table[:, None] * key_heads + torch.arange(key_heads, device=query.device)[:, None]

    def gather(buffer: Tensor) -> Tensor:
        """Return the rows' keys or values, float32 [rows, key heads, tokens, width]."""
        pages = buffer.flatten(0, 1).index_select(0, blocks.flatten())
        return pages.view(rows, key_heads, -1, buffer.shape[3]).float()

    keys = gather(cache[0])
    values = gather(cache[1])
    distance = lengths[:, None] - 1 - torch.arange(keys.shape[2], device=query.device)  # back from the newest token
    masked = distance < 0
    if spec.window:
        masked = masked | (distance >= spec.window)
    grouped_query = (query.float() * spec.scale).reshape(rows, key_heads, -1, width)  # by the key head that they share
    scores = spec.capped(grouped_query @ keys.mT)
    scores.masked_fill_(masked[:, None, None], -torch.inf)
    weights = spec.weights(scores.view(rows, heads, 1, -1)).reshape(scores.shape)
    values.masked_fill_(masked[:, None, :, None], 0)  # a weight of 0 would not cancel a NaN
    return (weights @ values).view(rows, heads, -1).to(query.dtype)
