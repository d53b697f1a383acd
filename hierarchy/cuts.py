"""Treecuts, as boolean masks over nodes: every leaf has exactly one node of a cut on its path."""

import torch
from torch import Tensor

from protect.hierarchy.tree import Tree

EVALUATION_RATES = (0.1, 0.3, 0.5, 0.7, 0.9)
DRAWS_PER_CUT = 20


def cut_from_dropped(tree: Tree, dropped: Tensor) -> Tensor:
    """The topmost dropped nodes, and the leaves under no dropped node. The root is never dropped."""
    stops = (dropped | tree.is_leaf) & (tree.depth > 0)
    return stops & (tree.sum_along_paths(stops.int()) == 1)


def sample_cuts(tree: Tree, rate: float, count: int = 1, generator: torch.Generator | None = None) -> Tensor:
    """[count, node]: cuts in which each internal node is dropped with probability `rate`."""
    draws = torch.rand(count, len(tree), generator=generator, device=tree.parent.device)
    return cut_from_dropped(tree, draws < rate)


def evaluation_cuts(tree: Tree, count: int = 25, seed: int = 0) -> Tensor:
    """Up to `count` distinct cuts of two labels or more, spread over the paper's five rates.

    They are drawn on the CPU, so every device scores a tree on the same cuts.
    """
    if count < len(EVALUATION_RATES) or count % len(EVALUATION_RATES):
        raise ValueError(f"The number of cuts must be a multiple of {len(EVALUATION_RATES)}, not {count}.")
    host, generator = Tree(**tree.to_dict()), torch.Generator().manual_seed(seed)
    each = count // len(EVALUATION_RATES)
    found: dict[bytes, Tensor] = {}
    for rate in EVALUATION_RATES:
        wanted = len(found) + each
        for _ in range(each * DRAWS_PER_CUT):
            (cut,) = sample_cuts(host, rate, generator=generator)
            if cut.sum() > 1:
                found.setdefault(cut.numpy().tobytes(), cut)
            if len(found) == wanted:
                break
    return torch.stack(list(found.values()) or [host.is_leaf]).to(tree.parent.device)
