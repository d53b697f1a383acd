"""Give each inner node a row of its own, so that it can be scored by name: without the tree, and without its leaves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.estimation import solve_ridge
from protect.classifier.head import Leaves
from protect.classifier.kernel import ROWS, similarity
from protect.hierarchy.tree import Tree

BLENDS_PER_PHOTO = 6
NEIGHBOURS = 100


def distil_inner_rows(tree: Tree, leaves: Leaves, generator: torch.Generator) -> Tensor:
    """For each inner node, the row whose logit is nearest to that of its best leaf.

    The photos alone would teach it nothing about hard pictures, so it is regressed on blends of similar ones.
    """
    (inner,) = (~tree.is_leaf).nonzero(as_tuple=True)
    size = leaves.rows.shape[1] - 1
    if tree.is_flat:  # the root is never scored
        return torch.zeros(1, size + 1)
    landmarks, centre = leaves.kernel.landmarks, leaves.embeddings.mean(0)
    cosines, offsets = landmarks @ landmarks.T, leaves.embeddings - centre
    neighbours = cosines.topk(min(NEIGHBOURS, len(cosines))).indices
    # The normaliser reads the other names. It is not regressed on, and cancels where classes have as many photos.
    normalizer_weight = leaves.rows[:, -1].mean()

    gram, moments = 0.1 * torch.eye(size, dtype=torch.float64), torch.zeros(size, len(inner))
    for _ in range(max(2, BLENDS_PER_PHOTO * len(landmarks) // ROWS)):
        blend = _blends(neighbours, generator)
        products = blend @ cosines
        length = (products * blend).sum(1, keepdim=True).clamp(min=1e-6).sqrt()
        # A new picture lies only partly in the span of the photos.
        inside = torch.empty_like(length).uniform_(0.6, 0.95, generator=generator)
        embeddings = centre + F.normalize(blend @ offsets, dim=-1) * offsets.norm(dim=-1).mean()
        vectors = leaves.vectors(similarity(products * inside / length), embeddings)
        best = tree.best_of_leaves(vectors @ leaves.rows.T)[:, inner] - normalizer_weight * vectors[:, size:]
        own = vectors[:, :size]
        gram.addmm_(own.double().T, own.double())
        moments.addmm_(own.T, best)
    return F.pad(solve_ridge(gram, moments).T, (0, 1), value=normalizer_weight.item())


def _blends(neighbours: Tensor, generator: torch.Generator) -> Tensor:
    """[ROWS, photo] weights: one photo, some of a neighbour and of any other, and a little of them all."""
    count = len(neighbours)
    first, other = torch.randint(count, (2, ROWS), generator=generator)
    near = neighbours[first, torch.randint(neighbours.shape[1], (ROWS,), generator=generator)]
    weights = F.pad(torch.rand(ROWS, 2, generator=generator).square(), (1, 0), value=1.0)
    noise = 0.7 / count**0.5 * torch.randn(ROWS, count, generator=generator)
    return noise.scatter_add_(1, torch.stack([first, near, other], dim=1), weights)
