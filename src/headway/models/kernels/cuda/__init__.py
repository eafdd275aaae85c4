"""Kernels for NVIDIA GPUs. Only `paged_attention` needs Triton."""
