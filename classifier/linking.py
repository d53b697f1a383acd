"""Find the photos of a class that are not independent of each other: copies, bursts, and photos of one scene."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.estimation import sample_evenly
from protect.classifier.kernel import ROWS

# Two photos are linked when they are more alike than this share of photos are to their nearest of another class.
BURST_QUANTILE = 0.99
# Where this share of the photos are in bursts, many more are of one scene, so the bar falls as far as this.
BURSTY_SHARE, SCENE_QUANTILE = 0.3, 0.9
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
    bursts, scenes = torch.arange(len(classes)), torch.arange(len(classes))
    by_class = classes.argsort(stable=True).split(classes.unique(return_counts=True)[1].tolist())
    by_class = tuple(members for members in by_class if len(members) > 1)
    rivals = _nearest_rivals(points, classes)
    burst_level = max(rivals.quantile(BURST_QUANTILE).item(), LEAST_BURST_COSINE)
    for members in by_class:
        bursts[members] = members[_components(points[members], burst_level)]

    burstiness = min((bursts.bincount()[bursts] > 1).float().mean().item() / BURSTY_SHARE, 1)
    scene_level = rivals.quantile(BURST_QUANTILE + burstiness * (SCENE_QUANTILE - BURST_QUANTILE)).item()
    for members in by_class:
        own, groups = points[members], given[members]
        # A class that seems to be mostly one scene is more often a class that is easy to tell apart.
        for level in torch.linspace(scene_level, burst_level, 4).tolist():
            roots = _components(own, level, groups)
            if roots.bincount().max() <= LARGEST_SCENE * len(members):
                break
        else:
            if len(apart[members].unique()) > 1 or len(groups[groups != 0].unique()) > 1:
                roots = _components(own, 1 - 1e-5, groups)
                bursts[members] = members[roots]
        scenes[members] = members[roots]
    return Links(bursts, scenes)


def _nearest_rivals(points: Tensor, classes: Tensor) -> Tensor:
    """For a sample of the photos, the cosine with the nearest of another class."""
    sample = sample_evenly(classes, 2 * ROWS, torch.Generator().manual_seed(0))
    cosines = points[sample].float() @ points[sample].float().T
    rivals = cosines.masked_fill_(classes[sample, None] == classes[sample], -1).amax(-1)
    rivals = rivals[(rivals > -1) & (rivals < COPY_COSINE)]  # one photo under two labels says nothing of the classes
    return rivals if len(rivals) else torch.tensor([COPY_COSINE])


def _components(points: Tensor, level: float, given: Tensor | None = None) -> Tensor:
    """Each point's lowest index among those that a chain of links leads to."""
    roots, points = torch.arange(len(points)), F.normalize(points.float(), dim=-1)
    for rows in roots.clone().split(max(1, ROWS * ROWS // len(points))):
        linked = points[rows] @ points.T > level
        if given is not None:
            linked |= (given[rows, None] == given) & (given != 0)
        first, second = linked.nonzero(as_tuple=True)
        first = rows[first]
        while (apart := roots[first] != roots[second]).any():
            first, second = first[apart], second[apart]
            low, high = roots[first].minimum(roots[second]), roots[first].maximum(roots[second])
            roots.scatter_reduce_(0, high, low, "amin")
            while not torch.equal(roots, roots[roots]):
                roots = roots[roots]
    return roots
