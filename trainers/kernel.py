"""A closed-form correction to zero-shot CLIP: kernel ridge regression on whitened features of several blocks.

Its constants were chosen on CIFAR-100's training images outside the shots; docs/presets.md has their ablation.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.hierarchy.tree import Tree

MAX_LANDMARKS = 4096  # past this many shots, a random subset spans the kernel
BLOCKS_SHARE = 3.5  # the weight of the blocks' features together, against 1 for CLIP's embedding
WHITENED_DIRECTIONS = 384
WHITENING_RIDGE = 3e-4  # times the number of shots
SHARPNESS = 2.0
RIDGE = 0.1
PRIOR_WEIGHT = 0.04  # of the zero-shot logit as the regression's prior mean, against a one-hot target of 1
SYNTHETIC_PER_SHOT = 6
NEIGHBOURS = 100
ROWS = 2048  # at a time, to bound memory


def text_weight(shots: float) -> float:
    """The zero-shot logit's weight in the final score: more where there are fewer shots a class."""
    return 0.025 + 0.09 / shots**0.5


def unseen_bonus(shots: float) -> float:
    """What lets a name without images compete with those that have some, in logits."""
    return (0.18 - 0.125 / shots**0.5) / text_weight(shots)


class Kernel(nn.Module):
    """Embeds an image as its similarity to each landmark, then CLIP's embedding, then a constant."""

    mean: Tensor
    scale: Tensor
    directions: Tensor
    damping: Tensor
    landmarks: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        for name in ("mean", "scale", "directions", "damping", "landmarks"):
            self.register_buffer(name, torch.empty(0))

    def fit(self, features: Tensor, labels: Tensor, part_sizes: Sequence[int]) -> "Kernel":
        """`features` are CLIP's embedding and then blocks' features, of these sizes."""
        self.mean = features.mean(0)
        embedding, *blocks = (features - self.mean).square().mean(0).split(list(part_sizes))
        # The embedding keeps its geometry. A block's channels are standardised, as far as few shots allow.
        variances = [embedding.sum().expand_as(embedding)]
        for block in blocks:
            variances.append((block + block.mean() * 16 / len(features)) * len(block) * len(blocks) / BLOCKS_SHARE)
        self.scale = (torch.cat(variances) + 1e-12).rsqrt()

        chosen = torch.randperm(len(features), device=features.device)[:MAX_LANDMARKS]
        self.directions, self.damping = self._nuisance(self._standardized(features[chosen]), labels[chosen])
        self.landmarks = self.whitened(features[chosen])
        return self

    @staticmethod
    def _nuisance(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The directions in which images of one class differ most, and how much of each to take away."""
        _, groups, sizes = labels.unique(return_inverse=True, return_counts=True)
        means = points.new_zeros(len(sizes), points.shape[1]).index_add_(0, groups, points) / sizes[:, None]
        residuals = (points - means[groups]) * (labels >= 0)[:, None]
        _, spreads, directions = torch.svd_lowrank(residuals, min(WHITENED_DIRECTIONS, *residuals.shape))
        ridge = max(WHITENING_RIDGE * len(points), 0.5)
        return directions.T.contiguous(), 1 - (ridge / (ridge + spreads.square())).sqrt()

    def _standardized(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) * self.scale, dim=-1)

    def whitened(self, features: Tensor) -> Tensor:
        points = self._standardized(features)
        return F.normalize(points - (points @ self.directions.T * self.damping) @ self.directions, dim=-1)

    def embed(self, cosines: Tensor, embeddings: Tensor) -> Tensor:
        return torch.cat([torch.exp(SHARPNESS * (cosines - 1)), embeddings, torch.ones_like(cosines[:, :1])], dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.embed(self.whitened(features) @ self.landmarks.T, features[:, : self.dim])


def _ridge(gram: Tensor, moments: Tensor, penalty: Tensor) -> Tensor:
    return torch.cholesky_solve(moments.double(), torch.linalg.cholesky(gram.double() + penalty)).float()


def shots_per_class(targets: Tensor) -> float:
    return len(targets) / len(targets.unique())


def unseen_vectors(kernel: Kernel, text: Tensor, bonus: float) -> Tensor:
    """[name, embedding]: among themselves, names without images are ranked exactly as zero-shot CLIP ranks them."""
    return F.pad(F.pad(text, (len(kernel.landmarks), 0)), (0, 1), value=bonus)


def fit_leaves(kernel: Kernel, tree: Tree, features: Tensor, targets: Tensor, text: Tensor) -> Tensor:
    """[leaf, embedding]: vectors whose products with the kernel's embedding are the leaves' logits.

    `text` are the leaves' text features, centred and multiplied by CLIP's logit scale.
    """
    count, centre, shots = len(kernel.landmarks), kernel.mean[: kernel.dim], shots_per_class(targets)
    own = torch.exp(SHARPNESS * (kernel.landmarks.double() @ kernel.landmarks.double().T - 1))
    gram, moments, mass = torch.zeros_like(own), own.new_zeros(len(text), count), text.new_zeros(len(text))
    prior = own.new_zeros(kernel.dim, count)
    for rows, nodes in zip(features.split(ROWS), targets.split(ROWS), strict=True):
        similarities, embeddings = kernel(rows)[:, :count].double(), rows[:, : kernel.dim]
        gram += similarities.T @ similarities
        prior += (embeddings - centre).double().T @ similarities
        at_leaf = tree.is_leaf[nodes]
        labels = tree.labels_of(nodes[at_leaf])
        moments.index_add_(0, labels, similarities[at_leaf])
        # An image labelled with an inner node is shared among its leaves as zero-shot CLIP would share it.
        outside = ~tree.contains(nodes[~at_leaf, None], tree.leaves)
        shares = (embeddings[~at_leaf] @ text.T).masked_fill(outside, -torch.inf).softmax(-1)
        moments.addmm_(shares.double().T, similarities[~at_leaf])
        mass += labels.bincount(minlength=len(text)) + shares.sum(0)
    moments = moments.addmm_(text.double(), prior, alpha=-PRIOR_WEIGHT).T
    weights = _ridge(gram, moments, RIDGE * own + 1e-6 * torch.eye(count, device=own.device)) / text_weight(shots)
    fitted = torch.cat([weights.T, text, -(text @ centre)[:, None]], dim=1)
    return torch.where(mass[:, None] >= 0.5, fitted, unseen_vectors(kernel, text, unseen_bonus(shots)))


def distil_nodes(kernel: Kernel, tree: Tree, features: Tensor, leaf_vectors: Tensor) -> Tensor:
    """[node, embedding]: for each inner node, the vector whose logit is nearest to that of its best leaf.

    The shots alone would teach it nothing about hard images, so it is regressed on blends of similar shots.
    """
    features = features[torch.randperm(len(features), device=features.device)[:MAX_LANDMARKS]]
    points, centre = kernel.whitened(features), kernel.mean[: kernel.dim]
    cosines, offsets, likeness = points @ kernel.landmarks.T, features[:, : kernel.dim] - centre, points @ points.T
    neighbours = likeness.topk(min(NEIGHBOURS, len(points))).indices

    size = leaf_vectors.shape[1]
    gram = leaf_vectors.new_zeros(size, size, dtype=torch.float64)
    (inner,) = (~tree.is_leaf).nonzero(as_tuple=True)
    moments = leaf_vectors.new_zeros(size, len(inner))
    for _ in range(max(2, SYNTHETIC_PER_SHOT * len(points) // ROWS)):
        blend = _blends(neighbours)
        length = ((blend @ likeness) * blend).sum(1, keepdim=True).clamp(min=1e-6).sqrt()
        # A new image lies only partly in the span of the shots.
        inside = torch.empty_like(length).uniform_(0.6, 0.95)
        embeddings = centre + F.normalize(blend @ offsets, dim=-1) * offsets.norm(dim=-1).mean()
        embedded = kernel.embed(blend @ cosines * inside / length, embeddings)
        gram += embedded.double().T @ embedded.double()
        moments += embedded.T @ tree.best_of_leaves(embedded @ leaf_vectors.T)[:, inner]
    vectors = leaf_vectors.new_empty(len(tree), size).index_copy_(0, tree.leaves, leaf_vectors)
    return vectors.index_copy_(0, inner, _ridge(gram, moments, 0.1 * torch.eye(size, device=gram.device)).T)


def _blends(neighbours: Tensor) -> Tensor:
    """[ROWS, shot] weights: one shot, some of a neighbour and of any other, and a little of them all."""
    count, device = len(neighbours), neighbours.device
    first, other = torch.randint(count, (2, ROWS), device=device)
    near = neighbours[first, torch.randint(neighbours.shape[1], (ROWS,), device=device)]
    weights = F.pad(torch.rand(ROWS, 2, device=device).square(), (1, 0), value=1.0)
    noise = 0.7 / count**0.5 * torch.randn(ROWS, count, device=device)
    return noise.scatter_add_(1, torch.stack([first, near, other], dim=1), weights)
