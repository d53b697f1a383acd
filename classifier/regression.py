"""Fit the leaves' rows: kernel ridge regression on the photos, blended with the names by each leaf's share of photos.

The constants are one set for all data, fitted on unused training images of five datasets; see docs/presets.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.estimation import even_weights, sample_evenly, softmax_regression, solve_ridge
from protect.classifier.head import Leaves, NameMap
from protect.classifier.kernel import ROWS, Kernel, similarity
from protect.hierarchy.tree import Tree

MAX_LANDMARKS = 4096  # past this many photos, an even sample spans the kernel, and all of them fit it
RIDGE = 0.1
MAX_NAME_LOGITS = 2e7  # to weigh the prompts on


class Weight(NamedTuple):
    """Of one term in the logit of a leaf with n photos: `none` if n is 0, and else `many + few / √n`."""

    none: float
    many: float
    few: float

    def __call__(self, photos: Tensor) -> Tensor:
        return torch.where(photos > 0, self.many + self.few * photos.clamp(min=1).rsqrt(), self.none)


VOTES = Weight(0.0, 12.5, 9.0)  # the regression on the photos' labels
ECHO = Weight(0.0, -5.0, -2.7)  # the regression on the names' probabilities, which the labels make redundant
NAME = Weight(1.13, 0.37, 0.39)  # the name's log-probability
NAME_BIAS = Weight(-0.79, 0.0, -0.28)  # the name's mean logit over all the photos
BIAS = Weight(4.9, 0.0, 4.3)


@dataclass(frozen=True)
class Examples:
    tree: Tree
    points: Tensor
    embeddings: Tensor
    targets: Tensor  # nodes
    shares: Tensor  # of a photo that each counts as: less than 1 in a burst

    @property
    def labels(self) -> Tensor:
        return labels_of(self.tree, self.targets)


class Names(NamedTuple):
    """The leaves' text features, scaled by how far the photos bear them out."""

    text: Tensor
    scale: float  # for a unit text feature of another name
    bonus: float = 0.0  # on the logits of names without photos, beyond `BIAS`


def labels_of(tree: Tree, targets: Tensor) -> Tensor:
    """-1 for an inner node."""
    return torch.where(tree.is_leaf[targets], tree.labels_of(targets), -1)


def weigh_prompts(prompts: Tensor, logit_scale: float, embeddings: Tensor, labels: Tensor) -> Names:
    """Mix the kinds of prompt, [kind, leaf, dim], as the photos bear them out. Mere ids get no weight."""
    weights = torch.full([len(prompts)], 1 / len(prompts))
    (known,) = (labels >= 0).nonzero(as_tuple=True)
    if len(known):
        most = int(min(2000, MAX_NAME_LOGITS / prompts.shape[1]))
        chosen = known[sample_evenly(labels[known], most, torch.Generator().manual_seed(0))]
        logits = logit_scale * torch.einsum("pd,kld->plk", embeddings[chosen].float(), prompts)
        weights = softmax_regression(logits, labels[chosen], even_weights(labels[chosen]), weights, 4.0)
    return Names(logit_scale * torch.einsum("k,kld->ld", weights, prompts), logit_scale * max(weights.sum().item(), 0))


def fit_leaves(
    examples: Examples, used: Tensor, names: Names, by_frequency: bool, generator: torch.Generator
) -> tuple[Leaves, NameMap]:
    """From the examples at the indices `used`. Classes are equally likely, unless `by_frequency`."""
    chosen = used[sample_evenly(examples.targets[used], MAX_LANDMARKS, generator)]
    kernel = Kernel.fit(examples.points[chosen].float(), examples.labels[chosen], generator)
    votes, photos = _regress(examples, used if len(used) > len(chosen) else chosen, kernel, names.text)

    text, weights = names.text, even_weights(examples.targets[chosen])
    centre = weights @ examples.embeddings[chosen].float() / len(chosen)
    mean_logits = text @ centre
    bias = BIAS(photos) + NAME_BIAS(photos) * (mean_logits - mean_logits.mean()) + names.bonus * (photos == 0)
    if by_frequency:
        bias += ((photos + 1) / (photos + 1).mean()).log()
    trust = NAME(photos)[:, None]
    rows = torch.cat([votes, trust * text, bias[:, None], -trust], dim=1)

    own_bias = BIAS.none + names.bonus - NAME_BIAS.none * mean_logits.mean().item()
    offset = F.pad(torch.tensor([own_bias, -NAME.none]), (rows.shape[1] - 2, 0))
    name_map = NameMap(torch.tensor(NAME.none * names.scale), NAME_BIAS.none * names.scale * centre, offset)
    return Leaves(kernel, rows, text, photos, BIAS(photos), examples.embeddings[chosen].float()), name_map


def _regress(examples: Examples, used: Tensor, kernel: Kernel, text: Tensor) -> tuple[Tensor, Tensor]:
    """[leaf, landmark] weights, and how many photos each leaf has."""
    tree, count = examples.tree, len(kernel.landmarks)

    def memberships(chunk: Tensor) -> tuple[Tensor, Tensor]:
        """A photo labelled with an inner node is shared among its leaves as the names would share it."""
        logits = examples.embeddings[chunk].float() @ text.T
        outside = ~tree.contains(examples.targets[chunk, None], tree.leaves)
        return logits.masked_fill(outside, -torch.inf).softmax(-1), logits.softmax(-1)

    chunks = used.split(ROWS)
    photos = torch.stack([examples.shares[chunk] @ memberships(chunk)[0] for chunk in chunks]).sum(0)
    has_label = torch.isin(tree.leaves, examples.targets[used])
    photos = photos.where((photos >= 0.5) | has_label, 0)

    def wanted(chunk: Tensor) -> Tensor:
        labelled, named = memberships(chunk)
        return VOTES(photos) * labelled + ECHO(photos) * named

    own = similarity(kernel.landmarks @ kernel.landmarks.T).double()
    identity = torch.eye(count, dtype=torch.float64)
    if len(used) == count:
        return solve_ridge(own + RIDGE * identity, torch.cat(list(map(wanted, chunks)))).T, photos
    # Nyström's approximation. The jitter is for landmarks that are copies of each other.
    gram, moments = RIDGE * own + 1e-5 * identity, own.new_zeros(count, len(text))
    for chunk in chunks:
        similarities = kernel(examples.points[chunk].float()).double()
        gram.addmm_(similarities.T, similarities)
        moments.addmm_(similarities.T, wanted(chunk).double())
    return solve_ridge(gram, moments).T, photos
