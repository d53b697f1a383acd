"""One frozen transformer block, shared by the text and image towers."""

import re
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from protect.encoders.linear import FrozenLinear
from protect.encoders.tensors import LazyTensors

QUICK_GELU_SLOPE = 1.702
MLP_ADAPTER_SCALE = 0.1
MASKED_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
TIMM_NAMES = {
    r"^trunk\.": "",
    r"^transformer\.resblocks": "blocks",
    r"\.ln_(\d)": r".norm\1",
    r"in_proj_": "qkv.",
    r"out_proj": "proj",
    r"c_fc": "fc1",
    r"c_proj": "fc2",
    r"^conv1": "patch_embed.proj",
    r"^class_embedding": "cls_token",
    r"^positional_embedding": "pos_embed",
    r"^ln_pre": "norm_pre",
    r"^ln_(post|final)": "norm",
}
_CHOOSING_KERNEL = threading.Lock()  # the choice is the whole process's, and has to be put back as it was


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention over [batch, head, token, channel]. The query comes scaled, and the mask is additive."""
    if query.is_cpu and query.dtype == torch.bfloat16:
        # At CLIP's lengths the fused CPU kernel is two to three times slower than this in bf16.
        scores = query @ key.mT
        return (scores if mask is None else scores + mask).softmax(-1) @ value
    if query.is_cuda and mask is not None:
        # On these short rows cuDNN's kernel, the default on some cards, is slower, and slow to prepare for a new shape.
        with nullcontext() if torch.compiler.is_compiling() else _CHOOSING_KERNEL, sdpa_kernel(MASKED_KERNELS):
            return F.scaled_dot_product_attention(query, key, value, mask, scale=1.0)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=1.0)


class Adapter(nn.Module):
    """Trainable low-rank terms beside one block's attention inputs and its MLP. It starts as no change."""

    def __init__(self, down: Tensor, heads: int) -> None:
        """`down` is [2, rank, width]: the first factor beside the attention, and that beside the MLP."""
        super().__init__()
        _, rank, width = down.shape
        self.down = nn.Parameter(down)
        self.to_qkv, self.to_mlp = nn.Parameter(torch.zeros(3 * width, rank)), nn.Parameter(torch.zeros(width, rank))
        self.query_scale = (width // heads) ** -0.5

    def add(self, output: Tensor, x: Tensor, in_mlp: bool) -> Tensor:
        # Scaled, so that one learning rate suits the queries, the keys and values, and the small residual stream.
        queries, others = self.to_qkv.tensor_split([x.shape[-1]])
        up = MLP_ADAPTER_SCALE * self.to_mlp if in_mlp else torch.cat([self.query_scale * queries, others])
        return output + F.linear(F.linear(x, self.down[int(in_mlp)].to(x.dtype)), up.to(x.dtype))


def plain_tensors(tensors: Mapping[str, Tensor], prefix: str = "") -> LazyTensors:
    """Those under `prefix`, by the names that timm would give them."""

    def renamed(key: str) -> str:
        for theirs, ours in TIMM_NAMES.items():
            key = re.sub(theirs, ours, key)
        return key

    sources = {renamed(key.removeprefix(prefix)): key for key in tensors if key.startswith(prefix)}
    return LazyTensors(sources, tensors.__getitem__)


def frozen(tensor: Tensor) -> nn.Parameter:
    """A copy, since a checkpoint's tensors are mapped from a file that may be replaced."""
    return nn.Parameter(tensor.to(torch.float32, copy=True), requires_grad=False)


class FrozenNorm(nn.Module):
    def __init__(self, tensors: Mapping[str, Tensor], name: str, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = frozen(tensors[f"{name}.weight"]), frozen(tensors[f"{name}.bias"]), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def frozen_linear(
    tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype, gain: Tensor | float = 1.0, input_gain: float = 1.0
) -> FrozenLinear:
    """With constant factors on its outputs and its input folded into the weights."""
    weight = tensors[f"{name}.weight"].flatten(1).float()
    bias = tensors.get(f"{name}.bias", weight.new_zeros(len(weight))).float()
    gains = torch.as_tensor(gain, dtype=torch.float32).expand(len(weight))
    return FrozenLinear(weight * (input_gain * gains[:, None]), bias * gains, dtype)


class Mlp(nn.Module):
    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype, activation: str, gain: Tensor | float = 1.0
    ) -> None:
        super().__init__()
        # QuickGELU is a SiLU between two scalings.
        self.activation, slope = ("silu", QUICK_GELU_SLOPE) if activation == "quick_gelu" else (activation, 1.0)
        self.expand = frozen_linear(tensors, f"{name}.fc1", dtype, slope)
        self.contract = frozen_linear(tensors, f"{name}.fc2", dtype, gain, 1 / slope)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.expand(x, self.activation))


class Block(nn.Module):
    """Products run in `dtype`; the residual stream and the norms stay in fp32."""

    def __init__(
        self, tensors: Mapping[str, Tensor], dtype: torch.dtype, heads: int, activation: str, eps: float
    ) -> None:
        super().__init__()
        self.heads, self.dtype = heads, dtype
        self.attention_norm, self.mlp_norm = FrozenNorm(tensors, "norm1", eps), FrozenNorm(tensors, "norm2", eps)
        width = len(self.mlp_norm.weight)
        query_scale = F.pad(torch.full([width], (width // heads) ** -0.5), (0, 2 * width), value=1.0)
        self.qkv = frozen_linear(tensors, "attn.qkv", dtype, query_scale)
        self.out = frozen_linear(tensors, "attn.proj", dtype, tensors.get("ls1.gamma", 1.0))
        self.mlp = Mlp(tensors, "mlp", dtype, activation, tensors.get("ls2.gamma", 1.0))

    def forward(
        self,
        x: Tensor,
        attend: Callable[[Tensor], Tensor],
        keep: Tensor | slice | None = None,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """Map [batch, token, width] to the same, or to the tokens in `keep` alone.

        `attend` takes [batch, token, 3, head, channel] and returns the kept tokens' mixed values.
        """
        normed = self.attention_norm(x).to(self.dtype)
        qkv = adapter.add(self.qkv(normed), normed, in_mlp=False) if adapter else self.qkv(normed)
        x = (x if keep is None else x[:, keep]) + self.out(attend(qkv.unflatten(-1, (3, self.heads, -1))))

        normed = self.mlp_norm(x).to(self.dtype)
        update = self.mlp(normed)
        return x + (adapter.add(update, normed, in_mlp=True) if adapter else update)


def frozen_blocks(
    tensors: Mapping[str, Tensor], dtype: torch.dtype, heads: int, activation: str, eps: float
) -> nn.ModuleList:
    depth = len({key.split(".")[1] for key in tensors if key.startswith("blocks.")})
    return nn.ModuleList(
        Block(plain_tensors(tensors, f"blocks.{index}."), dtype, heads, activation, eps) for index in range(depth)
    )
