"""Small pieces of statistics that the head and its calibration share."""

import torch
from torch import Tensor


def solve_ridge(penalized_gram: Tensor, moments: Tensor) -> Tensor:
    return torch.cholesky_solve(moments.double(), torch.linalg.cholesky(penalized_gram.double())).float()


def softmax_regression(
    terms: Tensor, labels: Tensor, weights: Tensor, prior: Tensor, strength: float, base: Tensor | float = 0.0
) -> Tensor:
    """The coefficients of `terms`, [row, choice, term], under which softmax best predicts the labels.

    They are pulled towards `prior` with the `strength` of that many rows. `weights` average 1.
    """
    chosen = labels[:, None]

    def loss(coefficients: Tensor) -> Tensor:
        misfit = -(base + terms @ coefficients).log_softmax(-1).gather(1, chosen)[:, 0]
        return weights @ misfit + strength / 2 * (coefficients - prior).square().sum()

    coefficients = prior
    for _ in range(20):  # Newton's method
        probabilities = (base + terms @ coefficients).softmax(-1)[..., None]
        centred = terms - (probabilities * terms).sum(1, keepdim=True)
        gradient = strength * (coefficients - prior) - weights @ centred.take_along_dim(chosen[..., None], 1)[:, 0]
        spread = (centred * (probabilities * weights[:, None, None]).sqrt()).flatten(0, 1)
        step, before = (
            torch.linalg.solve(spread.T @ spread + strength * torch.eye(len(prior)), gradient),
            loss(coefficients),
        )
        while step.abs().max() > 1e-3 and loss(coefficients - step) > before:
            step /= 2
        coefficients = coefficients - step
        if step.abs().max() <= 1e-3:
            break
    return coefficients


def even_weights(classes: Tensor, within: Tensor | None = None) -> Tensor:
    """Weights that average 1, give each class the same total, and follow `within` inside a class."""
    kinds, index = classes.unique(return_inverse=True)
    within = torch.ones(len(classes)) if within is None else within
    return len(classes) / len(kinds) * within / index.bincount(within)[index].float()


def rank_in_class(classes: Tensor) -> Tensor:
    """For each, how many of its class come before it."""
    ordered, order = classes.sort(stable=True)
    ranks = torch.arange(len(classes)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_copy_(0, order, ranks)


def sample_evenly(classes: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` indices in rising order, drawn from each class in turn, so that small classes are whole."""
    shuffled = torch.randperm(len(classes), generator=generator)
    in_turns = shuffled[rank_in_class(classes[shuffled]).argsort(stable=True)]
    return in_turns[:count].sort().values
