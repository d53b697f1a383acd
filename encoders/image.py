"""A ViT of CLIP's, SigLIP's or DINOv2's kind, which takes prompts and adapters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.encoders.block import (
    Adapter,
    FrozenNorm,
    Mlp,
    attention,
    frozen,
    frozen_blocks,
    frozen_linear,
    plain_tensors,
)

# On a CPU, images pass through in groups of about this many tokens, whose activations stay in its cache.
CPU_CHUNK_TOKENS = 1024
CLASS_TOKEN = slice(0, 1)
KNOWN_TENSORS = re.compile(
    r"cls_token|reg_token|pos_embed|proj|attn_pool\.latent|blocks\.\d+\.ls[12]\.gamma"
    r"|(patch_embed\.proj|norm_pre|norm|head|head\.proj|attn_pool\.(q|kv|proj|norm|mlp\.fc[12])"
    r"|blocks\.\d+\.(norm[12]|attn\.(qkv|proj)|mlp\.fc[12]))\.(weight|bias)"
)


@dataclass(frozen=True)
class ImagePrompt:
    """Tokens appended to the patches. They get no positional embedding, so their order is immaterial."""

    shallow: Tensor  # [token, width]
    deep: Sequence[Tensor] = ()  # replacing them at blocks 1, 2, ...
    normalized: bool = True  # whether `shallow` passes through the tower's first norm


def attend(qkv: Tensor, queries: slice = slice(None)) -> Tensor:
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return attention(query[:, :, queries], key, value).transpose(1, 2).flatten(2)


def _append(x: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([x, tokens.expand(len(x), -1, -1)], dim=1)


def runs_tensors(tensors: Mapping[str, Tensor]) -> bool:
    """Whether `VisionTransformer` has a place for each of a tower's tensors."""
    own = plain_tensors(tensors)
    return all(map(KNOWN_TENSORS.fullmatch, own)) and {"pos_embed", "norm.bias"} <= set(own)


class AttentionPool(nn.Module):
    """SigLIP's head. Its one query is constant, so neither keys nor values are computed for each token."""

    def __init__(
        self, tensors: Mapping[str, Tensor], dtype: torch.dtype, heads: int, activation: str, eps: float
    ) -> None:
        super().__init__()
        query = frozen_linear(tensors, "q", torch.float32)(tensors["latent"]).view(heads, -1)
        keys, values = tensors["kv.weight"].float().unflatten(0, (2, *query.shape))
        self.probes = frozen(torch.einsum("hc,hcw->hw", query * query.shape[1] ** -0.5, keys))
        self.values = frozen(values)
        self.value_bias = frozen(tensors.get("kv.bias", query.new_zeros(2 * query.numel())).chunk(2)[1])
        self.out, self.norm = frozen_linear(tensors, "proj", dtype), FrozenNorm(tensors, "norm", eps)
        self.mlp = Mlp(tensors, "mlp", dtype, activation)

    def forward(self, x: Tensor) -> Tensor:
        mixed = (x @ self.probes.T).softmax(1).mT @ x
        pooled = self.out(torch.einsum("bhw,hcw->bhc", mixed, self.values).flatten(1) + self.value_bias).float()
        return pooled + self.mlp(self.norm(pooled))


class VisionTransformer(nn.Module):
    def __init__(
        self, tensors: Mapping[str, Tensor], dtype: torch.dtype, heads: int, activation: str, eps: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.width, _, *self.patch_size = tensors["patch_embed.proj.weight"].shape
        self.patch_embedding = frozen_linear(tensors, "patch_embed.proj", dtype)
        self.positional_embedding = frozen(tensors["pos_embed"].view(-1, self.width))
        leading = [tensors[name].view(-1, self.width) for name in ("cls_token", "reg_token") if name in tensors]
        self.leading_tokens = frozen(torch.cat([torch.empty(0, self.width), *leading]))
        self.first_norm = FrozenNorm(tensors, "norm_pre", eps) if "norm_pre.weight" in tensors else nn.Identity()
        self.blocks = frozen_blocks(tensors, dtype, heads, activation, eps)
        self.depth = len(self.blocks)
        self.final_norm = FrozenNorm(tensors, "norm", eps)
        pool = plain_tensors(tensors, "attn_pool.")
        self.pool = AttentionPool(pool, dtype, heads, activation, eps) if pool else None
        tensors = {"head.weight": tensors["proj"].T} if "proj" in tensors else tensors
        self.projections = nn.Sequential(
            *(
                frozen_linear(tensors, name, torch.float32)
                for name in ("head", "head.proj")
                if f"{name}.weight" in tensors
            )
        )

    def forward(
        self,
        images: Tensor,
        prompt: ImagePrompt | None = None,
        adapters: Sequence[Adapter] = (),
        pooled_blocks: Sequence[int] = (),
        patch_share: float = 1.0,
    ) -> Tensor:
        """Unit features of normalised images, followed by the mean patch after each of `pooled_blocks`.

        `adapters` belong to the last blocks. With a `patch_share` below 1, each image keeps a random part.
        """
        tokens = len(self.positional_embedding) * patch_share
        groups = images.split(max(1, int(CPU_CHUNK_TOKENS / tokens))) if images.is_cpu else [images]
        return torch.cat([self._encode(group, prompt, adapters, pooled_blocks, patch_share) for group in groups])

    def _encode(
        self,
        images: Tensor,
        prompt: ImagePrompt | None,
        adapters: Sequence[Adapter],
        pooled_blocks: Sequence[int],
        patch_share: float,
    ) -> Tensor:
        x, leading = self.embed(images), len(self.leading_tokens)
        if patch_share < 1:
            # The leading tokens' draws are the lowest, so they stay, and stay first.
            draws = F.pad(torch.rand_like(x[:, leading:, 0]), (leading, 0), value=-1)
            kept = draws.argsort(dim=1, stable=True)[:, : max(leading + 1, round(patch_share * x.shape[1]))]
            x = x.take_along_dim(kept[..., None], dim=1)
        own_tokens, pooled = x.shape[1], []
        if prompt:
            x = _append(x, self.first_norm(prompt.shallow) if prompt.normalized else prompt.shallow)
        for index, adapter in enumerate([*[None] * (len(self.blocks) - len(adapters)), *adapters]):
            if prompt and 0 < index <= len(prompt.deep):
                x = _append(x[:, :own_tokens], prompt.deep[index - 1])
            if index < self.depth - 1 or self.pool:
                x = self.blocks[index](x, attend, adapter=adapter)
            else:
                x = self.blocks[index](x, partial(attend, queries=CLASS_TOKEN), CLASS_TOKEN, adapter)
            if index in pooled_blocks:
                pooled.append(F.layer_norm(x[:, leading:own_tokens].mean(1), [self.width]))
        return torch.cat([self.summarize(x[:, :own_tokens]), *pooled], dim=1)

    def summarize(self, x: Tensor) -> Tensor:
        """From the last block's tokens to unit features."""
        summary = self.pool(self.final_norm(x)) if self.pool else self.final_norm(x[:, 0])
        return F.normalize(self.projections(summary), dim=-1)

    def embed(self, images: Tensor) -> Tensor:
        """The first block's tokens."""
        height, width = self.patch_size
        patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        x = self.patch_embedding(patches.flatten(3).flatten(1, 2))
        x = torch.cat([self.leading_tokens.expand(len(x), -1, -1), x], dim=1)
        # Some towers give their leading tokens no position.
        return self.first_norm(
            x + F.pad(self.positional_embedding, (0, 0, x.shape[1] - len(self.positional_embedding), 0))
        )
