"""How alike two pictures are, once the ways in which pictures of one class differ are damped."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCKS_SHARE = 2.0  # the weight of a tower's blocks together, against 1 for its embedding
WHITENED_DIRECTIONS = 512
WHITENING_RIDGE = 3e-4  # times the number of photos
SHARPNESS = 2.0
ROWS = 2048  # at a time, to bound memory

# For each tower, the size of its embedding and then of each block's features.
Layout = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Standardizer:
    """Maps features to unit points."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, features: Tensor, layout: Layout) -> "Standardizer":
        mean = sum(rows.float().sum(0) for rows in features.split(ROWS)) / torch.tensor(len(features))
        variance = sum((rows - mean).square().sum(0) for rows in features.split(ROWS)) / torch.tensor(len(features))
        spreads = []
        for tower, sizes in zip(variance.split([sum(sizes) for sizes in layout]), layout, strict=True):
            embedding, *blocks = tower.split(list(sizes))
            # The embedding keeps its geometry. A block's channels are standardised, as far as few photos allow.
            spreads.append(embedding.sum().expand_as(embedding))
            for block in blocks:
                spreads.append((block + block.mean() * 16 / len(features)) * len(block) * len(blocks) / BLOCKS_SHARE)
        return cls(mean, (torch.cat(spreads) + 1e-9).rsqrt())

    def __call__(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) * self.scale, dim=-1)


@dataclass(frozen=True)
class Kernel:
    """Maps points to their similarity with each landmark."""

    directions: Tensor  # [channel, direction]
    damping: Tensor
    landmarks: Tensor  # whitened

    @classmethod
    def fit(cls, landmarks: Tensor, labels: Tensor, generator: torch.Generator) -> "Kernel":
        _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
        means = landmarks.new_zeros(len(sizes), landmarks.shape[1]).index_add_(0, classes, landmarks) / sizes[:, None]
        residuals = (landmarks - means[classes])[(labels >= 0) & (sizes[classes] > 1)]
        variances, directions = _main_directions(residuals, generator)
        ridge = max(WHITENING_RIDGE * len(landmarks), 0.5)
        damping = 1 - (ridge / (ridge + variances)).sqrt()
        return cls(directions, damping, cls(directions, damping, landmarks).whitened(landmarks))

    def whitened(self, points: Tensor) -> Tensor:
        return F.normalize(points - (points @ self.directions * self.damping) @ self.directions.T, dim=-1)

    def __call__(self, points: Tensor) -> Tensor:
        return similarity(self.whitened(points) @ self.landmarks.T)


def similarity(cosines: Tensor) -> Tensor:
    return torch.exp(SHARPNESS * (cosines - 1))


def _main_directions(rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A randomised PCA. PyTorch's own can only draw from the global generator."""
    sketch = torch.randn(len(rows), min(WHITENED_DIRECTIONS, *rows.shape), generator=generator)
    for _ in range(2):
        basis = torch.linalg.qr(rows.T @ sketch).Q
        sketch = rows @ basis
    variances, rotation = torch.linalg.eigh((sketch.T @ sketch).double())
    return variances.float().clamp(min=0), basis @ rotation.float()
