"""The presets' image tower in int8. It needs no calibration, and no image affects another.

A few channels of a ViT's residual stream are far larger than the rest, and would leave those a step or two of a byte.
So the stream is kept rotated, which spreads them over all channels, and the rotation is folded into the weights.
A normalised token is then close to Gaussian, and one fixed scale suits them all. The inputs of the two products that
write to the stream are not normalised, and get a scale for each token.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.encoders.block import Block, FrozenNorm, plain_tensors
from protect.encoders.image import CLASS_TOKEN, CPU_CHUNK_TOKENS, VisionTransformer, attend
from protect.encoders.linear import FrozenLinear
from protect.encoders.quantized import CENTRE, ByteLinear, to_bytes, weight_limit
from protect.encoders.tensors import LazyTensors
from protect.encoders.workers import in_streams

REVISION = 1  # raise it whenever the same weights would give other features
NORMED_STEP = 4 / 127  # a normalised token is clipped at four standard deviations
HIDDEN_ZERO = 24  # the bytes below it are for an activation's small negative lobe
SAFE_EXPONENT = 100  # of two, well within the range of bf16 and fp32
LOWEST_ACTIVATION = {"silu": 0.279, "gelu": 0.171, "gelu_tanh": 0.171}


def _hartley(size: int) -> Tensor:
    """Orthogonal and symmetric, with no large entry."""
    fourier = torch.fft.fft(torch.eye(size), norm="ortho")
    return fourier.real - fourier.imag


class Rotation:
    """Of the last dimension: fixed signs, then the Kronecker product of two small matrices."""

    def __init__(self, width: int) -> None:
        inner = math.gcd(width, 32)
        self._outer, self._inner = _hartley(width // inner), _hartley(inner)
        self._signs = torch.randint(2, [width], generator=torch.Generator().manual_seed(0)) * 2.0 - 1

    def _mix(self, x: Tensor) -> Tensor:
        return (self._outer @ (x.unflatten(-1, (len(self._outer), -1)) @ self._inner)).flatten(-2)

    def centred(self, x: Tensor) -> Tensor:
        """Every reader of the stream subtracts its mean, so that is done once, as it is written."""
        return self._mix((x - x.mean(-1, keepdim=True)).contiguous().mul_(self._signs))

    def undo(self, x: Tensor) -> Tensor:
        return self._mix(x) * self._signs


def attention_in_base_two(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Over [head, token, channel], into fp32. The query comes scaled by log2(e) too.

    A softmax is twice as fast if it does not subtract each row's maximum, and few heads overflow without that.
    """
    weights = (query @ key.mT).exp2_()
    sums = weights.sum(-1, keepdim=True).float()
    if len(wild := (sums.log2().abs() > SAFE_EXPONENT).any(1).nonzero()[:, 0]):
        scores = query[wild] @ key[wild].mT
        weights[wild] = shifted = scores.sub_(scores.amax(-1, keepdim=True)).exp2_()
        sums[wild] = shifted.sum(-1, keepdim=True).float()
    return (weights @ value).float().div_(sums)


class Int8Block(nn.Module):
    """The function of an fp32 block, which it uses up, on the rotated stream. Attention runs in `dtype`."""

    def __init__(self, block: Block, rotation: Rotation, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.dtype, self.eps = block.heads, dtype, block.mlp_norm.eps
        self.activation, limit = block.mlp.activation, weight_limit(dtype)
        self.least_peak = LOWEST_ACTIVATION[self.activation] * (255 - HIDDEN_ZERO) / HIDDEN_ZERO

        def reader(norm: FrozenNorm, layer: FrozenLinear) -> ByteLinear:
            weight = rotation.centred(layer.weight * (NORMED_STEP * norm.weight))
            return ByteLinear(weight, layer.bias + layer.weight @ norm.bias, CENTRE, limit)

        def writer(layer: FrozenLinear, zero: int) -> ByteLinear:
            return ByteLinear(rotation.centred(layer.weight.T).T, rotation.centred(layer.bias), zero, limit)

        for tensor in (block.qkv.weight, block.qkv.bias):
            tensor[: len(tensor) // 3] *= math.log2(math.e)
        self.qkv, self.out = reader(block.attention_norm, block.qkv), writer(block.out, CENTRE)
        self.expand, self.contract = reader(block.mlp_norm, block.mlp.expand), writer(block.mlp.contract, HIDDEN_ZERO)

    def forward(self, x: Tensor, keep: slice = slice(None)) -> Tensor:
        """Map [batch, token, width], which is overwritten, to the tokens in `keep`."""
        qkv = self.qkv(self._normed(x), self.dtype).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)
        mixed = attention_in_base_two(query[:, keep], key, value).unflatten(0, (len(x), -1)).transpose(1, 2).flatten(2)
        x = self.out.add_to(x[:, keep], mixed, mixed.abs().amax(-1, keepdim=True))

        hidden = self.expand(self._normed(x), activation=self.activation)
        return self.contract.add_to(x, hidden, hidden.amax(-1, keepdim=True).clamp_min_(self.least_peak))

    def _normed(self, x: Tensor) -> Tensor:
        variance = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1]
        steps = (x * ((variance + self.eps).rsqrt_() / NORMED_STEP)).clamp_(-127, 127)
        return to_bytes(steps, x.new_ones(()), CENTRE)


class Int8Tower(nn.Module):
    """`VisionTransformer`'s features, nearly, for inference on a CPU. It takes neither prompts nor adapters."""

    def __init__(
        self, tensors: Mapping[str, Tensor], dtype: torch.dtype, heads: int, activation: str, eps: float
    ) -> None:
        super().__init__()
        self.arithmetic = [REVISION, str(dtype), weight_limit(dtype)]
        self.depth = len({key.split(".")[1] for key in tensors if key.startswith("blocks.")})
        # Where no norm comes before it, the first block alone made nine tenths of the error, so it is left in `dtype`.
        first = 0 if "norm_pre.weight" in tensors else 1
        rounded = tuple(f"blocks.{index}." for index in range(first, self.depth))
        rest = LazyTensors({key: key for key in tensors if not key.startswith(rounded)}, tensors.__getitem__)
        self.ends = VisionTransformer(rest, dtype, heads, activation, eps)
        self.width, self.rotation = self.ends.width, Rotation(self.ends.width)

        def block(prefix: str) -> Int8Block:
            exact = Block(plain_tensors(tensors, prefix), torch.float32, heads, activation, eps)
            return Int8Block(exact, self.rotation, dtype)

        self.blocks = nn.ModuleList(in_streams(block, rounded, streams=2))  # each holds a block in fp32

    @torch.no_grad()
    def forward(self, images: Tensor, pooled_blocks: Sequence[int] = ()) -> Tensor:
        groups = images.split(max(1, CPU_CHUNK_TOKENS // len(self.ends.positional_embedding)))
        return torch.cat([self._encode(group, pooled_blocks) for group in groups])

    def _encode(self, images: Tensor, pooled_blocks: Sequence[int]) -> Tensor:
        x, leading, pooled = self.ends.embed(images), len(self.ends.leading_tokens), []
        first = self.ends.depth
        x = self.rotation.centred(self.ends.blocks[0](x, attend) if first else x)
        for index in range(self.depth):
            if index >= first:
                keep = slice(None) if index < self.depth - 1 or self.ends.pool else CLASS_TOKEN
                x = self.blocks[index - first](x, keep)
            if index in pooled_blocks:
                pooled.append(F.layer_norm(self.rotation.undo(x[:, leading:].mean(1)), [self.width]))
        return torch.cat([self.ends.summarize(self.rotation.undo(x)), *pooled], dim=1)
