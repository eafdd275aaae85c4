"""Compile the paged-attention kernels, which needs no GPU and no driver, and print what they use as JSON."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from headway.inference.builtin.engine import PAGE_SIZE
from headway.models.kernels.cuda import paged_attention

# dtype, query heads, key heads, width, soft cap: Qwen3-8B, Gemma-2 in float32, and a width that is no power of 2
LAYERS = [("bf16", 32, 8, 128, None), ("fp32", 16, 8, 256, 50.0), ("fp16", 32, 1, 80, None)]


def build(kernel, types, constants, target, options):
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = {(number,): [["tt.divisibility", 16]] for number, name in enumerate(types) if name.startswith("*")}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", target, 32), options=options)


builds = []
for target in (80, 90):
    for dtype, heads, key_heads, width, softcap in LAYERS:
        itemsize = 4 if dtype == "fp32" else 2
        constants = paged_attention.constants(heads, key_heads, width, width, PAGE_SIZE["cuda"], itemsize, softcap)
        types = [*[f"*{dtype}"] * 3, "*i32", "*i64", "*fp32", "*fp32", "fp32", "i32", "i32"]
        attend = build(paged_attention.attend_split, types, constants, target, paged_attention.LAUNCH_OPTIONS)
        constants = {"WIDTH": width, "WIDTH_TILE": constants["VALUE_TILE"], "SPLIT_TILE": paged_attention.MAX_SPLITS}
        join = build(paged_attention.join_splits, ["*fp32", "*fp32", f"*{dtype}", "i32"], constants, target, {})
        assert attend.asm["cubin"] and join.asm["cubin"]
        shared = max(attend.metadata.shared, join.metadata.shared)
        builds.append({"target": target, "dtype": dtype, "shared": shared, "tensor_cores": "mma" in attend.asm["ptx"]})
print(json.dumps(builds))
