"""References for the kernels that only CUDA has. Each gets CPU tensors, and counts as one launch."""

import contextlib
import sys

import torch

from simcuda.device import aten, launch

_UNUSED = torch.zeros(2, dtype=torch.int64)  # outputs that only the real backward kernels read


def cuda_only(name):
    def register(reference):
        aten.impl(name, lambda *args, **kwargs: launch(name, reference, args, kwargs), "CUDA")
        return reference

    return register


@cuda_only("_softmax")
def _softmax(x, dim, widen):
    return (x.float() if widen else x).softmax(dim)


@cuda_only("_softmax_backward_data")
def _softmax_backward(grad, output, dim, dtype):
    return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(dtype)


@cuda_only("histc")
def _histc(x, *args):
    """On a GPU it also takes integers, which is how a mixture of experts counts its tokens."""
    return x.float().histc(*args).to(x.dtype)


@cuda_only("_fused_rms_norm")
def _rms_norm(x, shape, weight, epsilon):
    factor = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * factor * weight.float()).to(x.dtype), factor


@cuda_only("_fused_rms_norm_backward")
def _rms_norm_backward(grad, x, shape, factor, weight, wanted):
    normed, scaled = x.float() * factor, grad.float() * weight.float()
    for_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * factor
    return for_x.to(x.dtype), (grad.float() * normed).flatten(0, -2).sum(0).to(weight.dtype)


@cuda_only("convolution")
def _convolution(x, weight, bias, *options):
    """It adds up in float32, as cuDNN does."""
    assert x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    return torch.convolution(x.float(), weight.float(), None if bias is None else bias.float(), *options).to(x.dtype)


@cuda_only("convolution_backward")
def _convolution_backward(grad, x, weight, *options):
    found = torch.ops.aten.convolution_backward(grad.float(), x.float(), weight.float(), *options)
    return tuple(None if part is None else part.to(x.dtype) for part in found)


def _per_query_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _scores(query, key, scale, bias, causal, window):
    """All are [..., heads, time, width]. The diagonal is at the lower right. `window` counts the keys before it."""
    scores = query.float() @ _per_query_head(key, query).mT * scale
    distance = torch.arange(key.shape[-2] - query.shape[-2], key.shape[-2])[:, None] - torch.arange(key.shape[-2])
    hidden = ((distance < 0) & causal) | (distance > (torch.inf if window is None else window))
    return scores.masked_fill(hidden, -torch.inf) + (0 if bias is None else bias.float())


def _attend(query, key, value, scale, *, bias=None, causal=False, window=None):
    scores = _scores(query, key, scale or query.shape[-1] ** -0.5, bias, causal, window)
    logsumexp = scores.logsumexp(-1)
    logsumexp.masked_fill_(logsumexp == -torch.inf, 0)  # a query that may see nothing gives 0
    return ((scores - logsumexp[..., None]).exp_() @ _per_query_head(value, query)).to(query.dtype), logsumexp


def _attend_backward(grad, query, key, value, output, logsumexp, scale, *, bias=None, causal=False, window=None):
    """Work from the given output and log-sum-exp, as the real kernels do."""
    scale, grad = scale or query.shape[-1] ** -0.5, grad.float()
    weights = (_scores(query, key, scale, bias, causal, window) - logsumexp[..., : query.shape[-2], None]).exp()
    for_scores = weights * (grad @ _per_query_head(value, query).mT - (grad * output.float()).sum(-1, keepdim=True))

    def per_key_head(tensor):
        return tensor.unflatten(-3, (key.shape[-3], -1)).sum(-3).to(query.dtype)

    for_query = (scale * for_scores @ _per_query_head(key, query)).to(query.dtype)
    return for_query, per_key_head(scale * for_scores.mT @ query.float()), per_key_head(weights.mT @ grad)


def _suits_flash(query, key, value):
    half = query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2
    widths = query.shape[-1] == value.shape[-1] <= 256 and query.shape[-1] % 8 == 0
    return half and widths and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1


@cuda_only("_scaled_dot_product_flash_attention")
def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert _suits_flash(query, key, value)
    lengths = query.shape[2], key.shape[2]
    return *_attend(query, key, value, scale, causal=causal), _UNUSED, _UNUSED, *lengths, _UNUSED, _UNUSED, _UNUSED


@cuda_only("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad, query, key, value, output, logsumexp, *rest, scale=None):
    return _attend_backward(grad, query, key, value, output, logsumexp, scale, causal=rest[5])


@cuda_only("_scaled_dot_product_efficient_attention")
def _efficient(query, key, value, bias, with_logsumexp, dropout=0.0, causal=False, *, scale=None):
    assert query.shape[1] == key.shape[1] and (not causal or query.shape[2] == key.shape[2])
    output, logsumexp = _attend(query, key, value, scale, bias=bias, causal=causal)
    return output, torch.nn.functional.pad(logsumexp, (0, -query.shape[2] % 32)), _UNUSED, _UNUSED


@cuda_only("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(grad, query, key, value, bias, output, logsumexp, *rest, scale=None):
    causal = len(rest) > 4 and rest[4]
    return *_attend_backward(grad, query, key, value, output, logsumexp, scale, bias=bias, causal=causal), None


def _sequences(query, key, value, query_starts, key_starts, most_queries, most_keys):
    """Yield each sequence's queries and keys, once the variable-length kernel's conditions are seen to hold."""
    assert _suits_flash(query, key, value) and query.ndim == 3
    assert query_starts.dtype == key_starts.dtype == torch.int32 and len(query_starts) == len(key_starts)
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    for number in range(len(query_starts) - 1):
        own, seen = (slice(*starts[number : number + 2].tolist()) for starts in (query_starts, key_starts))
        assert own.stop - own.start <= most_queries and seen.stop - seen.start <= most_keys
        yield own, seen


def _heads_first(tensor):
    return tensor.transpose(0, 1)


@cuda_only("_flash_attention_forward")
def _varlen(query, key, value, *rest, scale=None, window_size_left=None, window_size_right=None):
    output, logsumexp = torch.zeros_like(query), torch.zeros(query.shape[1], len(query))
    for own, seen in _sequences(query, key, value, *rest[:4]):
        inputs = map(_heads_first, (query[own], key[seen], value[seen]))
        attended, logsumexp[:, own] = _attend(*inputs, scale, causal=rest[5], window=window_size_left)
        output[own] = _heads_first(attended)
    return output, logsumexp, _UNUSED, _UNUSED, _UNUSED


@cuda_only("_flash_attention_backward")
def _varlen_backward(grad, query, key, value, output, logsumexp, *rest, scale=None, window_size_left=None, **_):
    for_query, for_key, for_value = map(torch.zeros_like, (query, key, value))
    for own, seen in _sequences(query, key, value, *rest[:4]):
        inputs = map(_heads_first, (grad[own], query[own], key[seen], value[seen], output[own]))
        found = _attend_backward(*inputs, logsumexp[:, own], scale, causal=rest[5], window=window_size_left)
        for_query[own], for_key[seen], for_value[seen] = map(_heads_first, found)
    return for_query, for_key, for_value


def _choose_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """Choose a kernel as torch does on an A100, or on an H100 with cuDNN's switched off."""
    operators = torch.ops.aten
    if attn_mask is None and _suits_flash(query, key, value) and (not is_causal or query.shape[2] == key.shape[2]):
        return operators._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    inputs = query, key, value, attn_mask
    if query.shape[1] == key.shape[1] and query.shape[-1] % (16 // query.dtype.itemsize) == 0:
        assert attn_mask is None or attn_mask.dtype == query.dtype, "invalid dtype for bias"
        return operators._scaled_dot_product_efficient_attention(*inputs, True, 0.0, is_causal, scale=scale)[0]
    return operators._scaled_dot_product_attention_math(*inputs, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


aten.impl("scaled_dot_product_attention", _choose_attention, "AutogradCUDA")


def _load_bitsandbytes():
    """Import it while no GPU seems to be there, and launch its plain-torch kernels as single ones."""
    sys.modules["kernels"] = None  # it would ask the hub for a kernel
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
    library = torch.library.Library("bitsandbytes", "IMPL")
    for name in ("quantize_4bit", "dequantize_4bit", "gemm_4bit"):
        if operator := getattr(torch.ops.bitsandbytes, name, None):
            library.impl(
                name, lambda *args, _name=name, _op=operator, **kwargs: launch(_name, _op, args, kwargs), "CUDA"
            )
    return library


with contextlib.suppress(ImportError):
    _bitsandbytes = _load_bitsandbytes()
