"""The authors' algorithms written plainly: the baseline for timing, and the oracle for tests.

Every call encodes its images again and gives each name 77 tokens, and ProTeCt calls the model once for each
internal node. Nothing here uses the package's encoders or its batched tree operations.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Classify = Callable[[Tensor, list[int]], Tensor]  # (images, nodes) -> logits


class PlainCoOp(nn.Module):
    def __init__(self, clip: Any, n_ctx: int = 16, phrase: str = "") -> None:
        super().__init__()
        self.clip, self.phrase = clip.requires_grad_(False), phrase or " ".join("X" * n_ctx)
        self.ctx = nn.Parameter(0.02 * torch.randn(n_ctx, clip.token_embedding.embedding_dim))
        self.dtype = clip.token_embedding.weight.dtype

    def encode_text(
        self, names: Sequence[str], ctx: Tensor | None = None, deep: dict[int, Tensor] | None = None
    ) -> Tensor:
        """`deep` maps a block to what replaces the context at its input."""
        clip, ctx = self.clip, self.ctx if ctx is None else ctx
        tokens = open_clip.tokenize([f"{self.phrase} {name.replace('_', ' ')}." for name in names]).to(ctx.device)

        def with_context(x: Tensor, vectors: Tensor) -> Tensor:
            vectors = vectors.to(self.dtype).expand(len(x), -1, -1)
            return torch.cat([x[:, :1], vectors, x[:, 1 + vectors.shape[1] :]], dim=1)

        x = with_context(clip.token_embedding(tokens), ctx) + clip.positional_embedding
        for index, block in enumerate(clip.transformer.resblocks):
            x = block(with_context(x, deep[index]) if deep and index in deep else x, attn_mask=clip.attn_mask)
        ends = clip.ln_final(x)[torch.arange(len(x)), tokens.argmax(-1)]
        return F.normalize((ends @ clip.text_projection).float(), dim=-1)

    def encode_image(self, images: Tensor) -> Tensor:
        return F.normalize(self.clip.encode_image(images.to(self.dtype)).float(), dim=-1)

    def forward(self, images: Tensor, names: Sequence[str]) -> Tensor:
        return self.clip.logit_scale.exp().float() * self.encode_image(images) @ self.encode_text(names).T


class PlainMaPLe(PlainCoOp):
    def __init__(self, clip: Any, n_ctx: int = 2, depth: int = 3) -> None:
        super().__init__(clip, n_ctx, "a photo of a")
        self.deep = nn.ParameterList(0.02 * torch.randn_like(self.ctx) for _ in range(depth - 1))
        self.projections = nn.ModuleList(
            nn.Linear(self.ctx.shape[1], clip.visual.conv1.out_channels) for _ in range(depth)
        )

    def encode_text(
        self, names: Sequence[str], ctx: Tensor | None = None, deep: dict[int, Tensor] | None = None
    ) -> Tensor:
        return super().encode_text(names, ctx, dict(enumerate(self.deep, 1)))

    def encode_image(self, images: Tensor) -> Tensor:
        tower, texts = self.clip.visual, [self.ctx, *self.deep]
        prompts = [self.projections[i](text).to(self.dtype).expand(len(images), -1, -1) for i, text in enumerate(texts)]
        x = tower.conv1(images.to(self.dtype)).flatten(2).mT
        x = torch.cat([tower.class_embedding.expand(len(x), 1, -1), x], dim=1) + tower.positional_embedding
        x = tower.ln_pre(torch.cat([x, prompts[0]], dim=1))
        for index, block in enumerate(tower.transformer.resblocks):
            if 0 < index < len(prompts):
                x = torch.cat([x[:, : -len(self.ctx)], prompts[index]], dim=1)
            x = block(x)
        return F.normalize((tower.ln_post(x[:, 0]) @ tower.proj).float(), dim=-1)


class PlainTree:
    def __init__(self, parents: Sequence[int], leaves: Sequence[int]) -> None:
        self.leaves, self.nodes = list(leaves), range(len(parents))
        self.children = {n: [c for c in self.nodes if c and parents[c] == n] for n in self.nodes}
        self.internal = [node for node in self.nodes if self.children[node]]
        self.ancestors = {0: [0]}  # each with the node itself
        for node in self.nodes[1:]:
            self.ancestors[node] = [*self.ancestors[parents[node]], node]

    @cached_property
    def _matrices(self) -> tuple[Tensor, Tensor]:
        dependency = torch.tensor([[j in self.ancestors[i] for j in self.internal] for i in self.internal]).float()
        # 1 where a kept node blocks the label (it is the node or above it); 0 where a dropped one does (it is below).
        blocks = [
            [1 if j in self.ancestors[i] else 0 if i in self.ancestors[j] else -1 for j in self.nodes]
            for i in self.internal
        ]
        return dependency, torch.tensor(blocks)

    def cut(self, dropped: Sequence[bool]) -> list[int]:
        """Algorithm 1 of the paper, with its dense matrices and without its misprints."""
        dependency, blocks = self._matrices
        kept = torch.tensor([node == 0 or not dropped[node] for node in self.internal]).float()
        kept = kept * (dependency @ kept == dependency.sum(1))
        blocked = blocks.clamp(min=0).float().T @ kept + (1 - blocks.abs()).float().T @ (1 - kept)
        return [node for node in self.nodes if blocked[node] == 0]

    def position(self, labels: Sequence[int], leaf: int) -> int:
        (index,) = [index for index, node in enumerate(labels) if node in self.ancestors[leaf]]
        return index

    def _cross_entropy(self, classify: Classify, images: Tensor, leaves: Sequence[int], labels: list[int]) -> Tensor:
        targets = torch.tensor([self.position(labels, leaf) for leaf in leaves], device=images.device)
        return F.cross_entropy(classify(images, labels), targets)

    def losses(
        self, classify: Classify, images: Tensor, leaves: Sequence[int], cut: list[int]
    ) -> tuple[Tensor, Tensor]:
        """DTL and NCL."""
        node_losses = []
        for node in self.internal:
            if beneath := [index for index, leaf in enumerate(leaves) if node in self.ancestors[leaf]]:
                own_leaves = [leaves[index] for index in beneath]
                node_losses.append(self._cross_entropy(classify, images[beneath], own_leaves, self.children[node]))
        return self._cross_entropy(classify, images, leaves, cut), torch.stack(node_losses).mean()

    def metrics(self, scores: Tensor, leaves: Sequence[int], cuts: Sequence[list[int]]) -> list[float]:
        """Leaf accuracy, HCA and MTA in percent, from [image, node] scores."""
        rows = []
        for row, leaf in zip(scores, leaves, strict=True):
            label_sets = [self.leaves, *(self.children[node] for node in self.ancestors[leaf][:-1]), *cuts]
            right = [int(row[labels].argmax()) == self.position(labels, leaf) for labels in label_sets]
            rows.append([right[0], all(right[: -len(cuts)]), sum(right[-len(cuts) :]) / len(cuts)])
        return (100 * torch.tensor(rows, dtype=torch.float64).mean(0)).tolist()

    def scores_by_tree(self, scores: Tensor) -> Tensor:
        under = [[leaf for leaf in self.leaves if node in self.ancestors[leaf]] for node in self.nodes]
        return torch.stack([scores[:, leaves].amax(1) for leaves in under], dim=1)
