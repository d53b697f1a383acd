"""A linear layer that is never trained, so it keeps no activations and can be laid out for the processor."""

import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.encoders.hardware import onednn_is_faster

# Only a hint for oneDNN's choice of layout: any number of rows runs.
TYPICAL_ROWS = 1024

# oneDNN and PyTorch each keep 1,024 compiled kernels, one a shape. Every cut has new shapes, so that would hold
# 0.3 GB to no gain. They read these variables at their first product.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    onednn_name: str
    onednn_algorithm: str = ""


ACTIVATIONS = {
    "none": Activation(lambda x: x, "none"),
    "silu": Activation(lambda x: F.silu(x, inplace=not x.requires_grad), "swish"),
    "gelu": Activation(F.gelu, "gelu", "none"),
    "gelu_tanh": Activation(partial(F.gelu, approximate="tanh"), "gelu", "tanh"),
}


class FrozenLinear(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", weight.to(dtype))
        self.register_buffer("bias", bias.to(dtype))
        self._uses_onednn = _can_pack(dtype)

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        x = x.to(self.weight.dtype)
        if not (x.is_cpu and self._uses_onednn):
            y = F.linear(x, self.weight, self.bias)
        elif x.requires_grad and torch.is_grad_enabled():
            y = _PackedProduct.apply(x, self)
        else:
            return _multiply(x, self.packed(), self.bias, activation)
        return ACTIVATIONS[activation].apply(y)

    def packed(self) -> Tensor:
        """The weight in oneDNN's layout, which then takes the plain one's place. `to_dense` gives that back."""
        if not (weight := self.weight).is_mkldnn:
            self.weight = weight = _pack(weight)
        return weight

    @cached_property
    def packed_transpose(self) -> Tensor:
        return _pack(self.weight.to_dense().T.contiguous())


def use_plain_products(tower: nn.Module) -> None:
    """For a tower that is to be traced: neither a compiler nor an exporter can read packed weights."""
    for layer in tower.modules():
        if isinstance(layer, FrozenLinear):
            layer.weight, layer._uses_onednn = layer.weight.to_dense(), False


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


def _multiply(x: Tensor, packed: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    _, name, algorithm = ACTIVATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, bias, name, [], algorithm)


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    """The packed product is private to PyTorch, so it is tried once before it is trusted."""
    weight = torch.eye(16, dtype=dtype)
    try:
        return onednn_is_faster(dtype) and all(
            torch.allclose(_multiply(weight, _pack(weight), None, name), plain.apply(weight.clone()), atol=1e-2)
            for name, plain in ACTIVATIONS.items()
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return _multiply(x, layer.packed(), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiply(gradient, ctx.layer.packed_transpose), None
