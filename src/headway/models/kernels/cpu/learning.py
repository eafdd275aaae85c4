"""The kernels of learning.c, built for this CPU."""

from __future__ import annotations

import torch

from headway.models.kernels.cpu import building
from headway.models.kernels.cpu.attention import TreeAttention
from headway.models.kernels.cpu.products import Products
from headway.models.kernels.cpu.rowwise import Rowwise


class LearningKernels:
    """The kernels for float32 or bfloat16. The constructor raises UnsupportedError."""

    def __init__(self, dtype: torch.dtype) -> None:
        library = building.library("learning", HALF=dtype == torch.bfloat16)
        self.attention = TreeAttention(library, dtype)
        self.products = Products(library, dtype)
        self.rowwise = Rowwise(library, dtype)
