"""Products of bytes on a CPU, through the oneDNN operators that PyTorch's compiler uses."""

import time
from functools import cache

import torch
from torch import Tensor, nn

from protect.encoders.linear import ACTIVATIONS, TYPICAL_ROWS
from protect.encoders.workers import on_one_core

CENTRE = 128  # the byte that stands for zero among signed values
ROUNDING = 1.5 * 2**23  # added to an fp32 number, it leaves the nearest integer in the lowest bits
PROBE_SECONDS = 0.04  # oneDNN's kernels take 0.0001 over the probe, and the loop that it falls back on 0.15


def to_bytes(x: Tensor, gains: Tensor, zero: int) -> Tensor:
    """`round(x * gains) + zero`, which must lie within a byte. Overwrites the fp32 `x`.

    Unsigned, since oneDNN takes thousands of times as long over signed inputs.
    """
    torch.addcmul(x.new_full(x.shape[-1:], ROUNDING + zero), x, gains, out=x)
    return x.view(torch.int32).to(torch.int8).view(torch.uint8)


class ByteLinear(nn.Module):
    """Weights in int8, with a scale for each output. The input is bytes, of which `zero` stands for 0."""

    weight: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, zero: int, limit: int) -> None:
        super().__init__()
        scales = torch.maximum(weight.amax(1), -weight.amin(1)).clamp_min(1e-20) / limit
        rounded = (weight / scales[:, None]).round_().to(torch.int8).contiguous()
        self.register_buffer("weight", torch.ops.onednn.qlinear_prepack(rounded, [TYPICAL_ROWS, weight.shape[1]]))
        self.register_buffer("scales", scales)
        self.register_buffer("bias", bias.contiguous())
        self.zero, self._weight_zeros = zero, torch.zeros(len(weight), dtype=torch.long)

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32, activation: str = "none") -> Tensor:
        return self._multiply(x, self.bias, dtype, activation)

    def add_to(self, stream: Tensor, x: Tensor, peaks: Tensor) -> Tensor:
        """Add the product with fp32 `x` to `stream`, overwriting both. Each token's peak becomes the top byte."""
        steps = peaks.clamp_min(1e-20) / (255 - self.zero)
        product = self._multiply(to_bytes(x, 1 / steps, self.zero), None, torch.float32, "none")
        return stream.addcmul_(product, steps).add_(self.bias)

    def _multiply(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype, activation: str) -> Tensor:
        _, name, algorithm = ACTIVATIONS[activation]
        weights = self.weight, self.scales, self._weight_zeros
        return torch.ops.onednn.qlinear_pointwise(x, 1.0, self.zero, *weights, bias, 1.0, 0, dtype, name, [], algorithm)


@cache
def weight_limit(dtype: torch.dtype) -> int:
    """The largest weight that this CPU multiplies rightly, or 0 if the private operators fail or crawl.

    Without VNNI, pairs of products are summed in 16 bits, which leaves 7 for a weight.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return 0
    try:
        return on_one_core(lambda: next((limit for limit in (127, 63) if _multiplies_well(limit, dtype)), 0))
    except (AttributeError, RuntimeError, TypeError):
        return 0


def _multiplies_well(limit: int, dtype: torch.dtype) -> bool:
    """Tried on the largest bytes and weights, which overflow first."""
    weight, x = torch.full([256, 256], 2.0**-14), torch.full([128, 256], 255, dtype=torch.uint8)
    layer, expected = ByteLinear(weight, -torch.ones(256), CENTRE, limit), (x.float() - CENTRE) @ weight.T - 1
    layer(x, dtype)  # which compiles its kernel
    started = time.thread_time()
    product = layer(x, dtype)
    return (
        time.thread_time() - started < PROBE_SECONDS
        and torch.allclose(product.float(), expected, atol=1e-2)
        and all(
            torch.allclose(layer(x, activation=name), plain.apply(expected.clone()), atol=1e-2)
            for name, plain in ACTIVATIONS.items()
        )
    )
