"""Find the photos of a class that are not independent of each other: copies, bursts, and photos of one scene."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.estimation import sample_evenly
from protect.classifier.kernel import ROWS

# Two photos are linked when they are more alike than this share of photos are to their nearest of another class.
SCENE_QUANTILE, BURST_QUANTILE = 0.9, 0.99
LEAST_BURST_COSINE, COPY_COSINE = 0.8, 0.999
LARGEST_SCENE = 0.8  # of a class


class Links(NamedTuple):
    """For each photo, the index of the first one in its group."""

    bursts: Tensor
    scenes: Tensor  # each holds whole bursts


def link(points: Tensor, classes: Tensor, given: Tensor, apart: Tensor) -> Links:
    """`given` are the user's own groups, 0 where there is none. `apart` marks photos said to be taken apart.

    A class that is all one burst by its looks, yet spans two groups or both kinds of photo, is from a fixed camera.
    Then only the groups and copies link its photos.
    """
    sample = sample_evenly(classes, 2 * ROWS, torch.Generator().manual_seed(0))
    cosines = points[sample].float() @ points[sample].float().T
    rivals = cosines.masked_fill_(classes[sample, None] == classes[sample], -1).amax(-1)
    rivals = rivals[(rivals > -1) & (rivals < COPY_COSINE)]  # one photo under two labels says nothing of the classes
    levels = (
        rivals.quantile(torch.tensor([BURST_QUANTILE, SCENE_QUANTILE])) if len(rivals) else torch.full([2], COPY_COSINE)
    )
    burst_level = max(levels[0].item(), LEAST_BURST_COSINE)
    scene_levels = torch.linspace(min(levels[1].item(), burst_level), burst_level, 4).tolist()

    bursts, scenes = torch.arange(len(classes)), torch.arange(len(classes))
    for members in classes.argsort(stable=True).split(classes.unique(return_counts=True)[1].tolist()):
        if len(members) > 1:
            own, groups = F.normalize(points[members].float(), dim=-1), given[members]
            bursts[members] = members[_components(own, burst_level, torch.zeros_like(groups))]
            # A class that seems to be mostly one scene is more often a class that is easy to tell apart.
            for level in scene_levels:
                roots = _components(own, level, groups)
                if roots.bincount().max() <= LARGEST_SCENE * len(members):
                    break
            else:
                if len(apart[members].unique()) > 1 or len(groups[groups != 0].unique()) > 1:
                    roots = _components(own, 1 - 1e-5, groups)
                    bursts[members] = members[roots]
            scenes[members] = members[roots]
    return Links(bursts, scenes)


def _components(points: Tensor, level: float, given: Tensor) -> Tensor:
    """Each point's lowest index among those that a chain of links leads to."""
    roots = torch.arange(len(points))
    for rows in roots.clone().split(max(1, ROWS * ROWS // len(points))):
        linked = (points[rows] @ points.T > level) | ((given[rows, None] == given) & (given != 0))
        first, second = linked.nonzero(as_tuple=True)
        first = rows[first]
        while (apart := roots[first] != roots[second]).any():
            first, second = first[apart], second[apart]
            low, high = roots[first].minimum(roots[second]), roots[first].maximum(roots[second])
            roots.scatter_reduce_(0, high, low, "amin")
            while not torch.equal(roots, roots[roots]):
                roots = roots[roots]
    return roots
