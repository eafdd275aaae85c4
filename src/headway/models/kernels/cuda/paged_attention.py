# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Attention for decoding over the paged cache, in Triton, with float32 scores.

A program serves one row and one key head, so keys are read once for all the query heads that share them. A row's tokens
are dealt between several programs (flash-decoding), so that a few long rows still fill the GPU. A second kernel joins
their results. Every length is read on the device, so the launches can be captured in a CUDA graph.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.models.attention import AttentionSpec, KeysValues
from headway.models.kernels import paged

LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}
MAX_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 8
_TILE_BYTES = 16 << 10  # of keys, and of values. Two stages of both fit in the 99 KB of the smallest GPUs since Ampere
_SMALLEST_TILE = 16  # tl.dot takes no shorter side
_NO_WINDOW = 1 << 30


def attend(query: Tensor, new: KeysValues, cache: KeysValues, batch: paged.PagedBatch, spec: AttentionSpec) -> Tensor:
    """The DecodeKernel for GPUs. The query, the new keys and values, and the result are [rows, heads, width]."""
    paged.write(cache, batch.write_pages, batch.write_offsets, new)
    rows, heads, key_width = query.shape
    _, key_heads, page_size, value_width = cache[1].shape
    multiprocessors = torch.cuda.get_device_properties(query.device).multi_processor_count
    programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
    splits = min(MAX_SPLITS, triton.cdiv(programs, rows * key_heads))
    partials = query.new_empty(rows, heads, splits, value_width, dtype=torch.float32)
    logsumexps = query.new_empty(rows, heads, splits, dtype=torch.float32)
    output = query.new_empty(rows, heads, value_width)
    shape = constants(heads, key_heads, key_width, value_width, page_size, query.element_size(), spec.softcap)
    attend_split[rows, key_heads, splits](
        query.contiguous(), *cache, batch.page_table, batch.lengths, partials, logsumexps,
        spec.scale, batch.page_table.stride(0), spec.window or _NO_WINDOW, **shape, **LAUNCH_OPTIONS,
    )  # fmt: skip
    join_splits[(rows * heads,)](partials, logsumexps, output, splits, value_width, shape["VALUE_TILE"], MAX_SPLITS)
    if spec.sinks is not None:  # a sink's share of the softmax goes to no value
        output *= (logsumexps.logsumexp(-1) - spec.sinks.float()).sigmoid()[:, :, None]
    return output


def constants(
    heads: int, key_heads: int, key_width: int, value_width: int, page_size: int, itemsize: int, softcap: float | None
) -> dict[str, Any]:
    """Return what `attend_split` is compiled for. It depends on the model alone, so no batch causes a compile."""
    repeats = heads // key_heads
    query_tile, key_tile, value_tile = (
        max(_SMALLEST_TILE, triton.next_power_of_2(size)) for size in (repeats, key_width, value_width)
    )
    tokens = _TILE_BYTES // (max(key_tile, value_tile) * itemsize)
    return {
        "KEY_HEADS": key_heads,
        "REPEATS": repeats,
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
        "PAGE_SIZE": page_size,
        "SOFTCAP": float(softcap or 0),
        "QUERY_TILE": query_tile,
        "KEY_TILE": key_tile,
        "VALUE_TILE": value_tile,
        "TOKEN_TILE": max(_SMALLEST_TILE, min(page_size, tokens)),  # it divides the page size
    }


@triton.jit(do_not_specialize=["table_stride", "window"])
def attend_split(
    queries, keys, values, page_table, lengths, partials, logsumexps, scale, table_stride, window,
    KEY_HEADS: tl.constexpr, REPEATS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
):  # fmt: skip
    """Attend to every `splits`-th tile of a row's tokens. Store the result and its log-sum-exp."""
    row, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    key_dims, value_dims = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    is_head = tl.arange(0, QUERY_TILE) < REPEATS
    heads = (row * KEY_HEADS + key_head) * REPEATS + tl.arange(0, QUERY_TILE)
    query_mask = is_head[:, None] & (key_dims < KEY_WIDTH)
    query = tl.load(queries + heads[:, None] * KEY_WIDTH + key_dims, mask=query_mask, other=0.0)

    length = tl.load(lengths + row).to(tl.int32)
    first = tl.maximum(length - window, 0)
    peak = tl.full([QUERY_TILE], -1e30, tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    weighted = tl.zeros([QUERY_TILE, VALUE_TILE], tl.float32)
    for tile in range(first // TOKEN_TILE + split, tl.cdiv(length, TOKEN_TILE), splits):
        start = tile * TOKEN_TILE
        positions = start + tl.arange(0, TOKEN_TILE)
        visible = (positions >= first) & (positions < length)
        page = tl.load(page_table + row * table_stride + start // PAGE_SIZE).to(tl.int64)
        slots = (page * KEY_HEADS + key_head) * PAGE_SIZE + start % PAGE_SIZE + tl.arange(0, TOKEN_TILE)[:, None]
        key = tl.load(keys + slots * KEY_WIDTH + key_dims, mask=visible[:, None] & (key_dims < KEY_WIDTH), other=0.0)
        value_mask = visible[:, None] & (value_dims < VALUE_WIDTH)
        value = tl.load(values + slots * VALUE_WIDTH + value_dims, mask=value_mask, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale  # float32 inputs are not cut to TF32
        if SOFTCAP > 0:
            scores = SOFTCAP * (1 - 2 / (1 + tl.exp(tl.minimum(2 * scores / SOFTCAP, 60.0))))  # tanh
        scores = tl.where(visible[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        weighted = weighted * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a split with no tile keeps its peak of -1e30, and so gets no weight
    results = heads * splits + split
    result_mask = is_head[:, None] & (value_dims < VALUE_WIDTH)
    tl.store(partials + results[:, None] * VALUE_WIDTH + value_dims, weighted / total[:, None], mask=result_mask)
    tl.store(logsumexps + results, peak + tl.log(total), mask=is_head)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    partials, logsumexps, outputs, splits, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, SPLIT_TILE: tl.constexpr
):
    """Average one head's partial results, each weighted by its share of the softmax."""
    head, dims = tl.program_id(0), tl.arange(0, WIDTH_TILE)
    is_split, results = tl.arange(0, SPLIT_TILE) < splits, head * splits + tl.arange(0, SPLIT_TILE)
    logsumexp = tl.load(logsumexps + results, mask=is_split, other=-float("inf"))
    weights = tl.exp(logsumexp - tl.max(logsumexp, 0))
    mask = is_split[:, None] & (dims[None, :] < WIDTH)
    parts = tl.load(partials + results[:, None] * WIDTH + dims[None, :], mask=mask, other=0.0)
    output = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(outputs + head * WIDTH + dims, output.to(outputs.dtype.element_ty), mask=dims < WIDTH)
