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


VOTES = Weight(0.0, 11.7, 18.6)  # the regression on the photos' labels
RIVALS = -11.6  # on the votes, times the mean 1 / √n: a leaf's few photos count for more where the others have many
ECHO = Weight(0.0, -3.1, -3.5)  # the regression on the names' probabilities, which the labels make redundant
NAME = Weight(1.24, 0.38, 0.53)  # the name's log-probability
NAME_BIAS = Weight(-0.78, 0.0, -0.28)  # the name's mean logit over all the photos
BIAS = Weight(3.4, 0.0, 0.9)
CROWDING = -0.87  # log n, less its mean: a leaf with many photos gets votes for that alone


class Blend(NamedTuple):
    """How one collection departs from those constants. Cross-validation finds it, and logits are linear in it."""

    photos: float = 0.0  # the share by which the votes grow
    names: float = 0.0  # the same for the names of leaves that have photos
    crowding: float = 0.0
    bonus: float = 0.0  # for a leaf that has none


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


@dataclass(frozen=True)
class Regression:
    kernel: Kernel
    votes: Tensor  # [leaf, landmark]
    photos: Tensor  # [leaf]
    has_labels: Tensor  # [leaf]: whether any of those is more than a guess
    names: Names
    embeddings: Tensor  # of the landmarks
    centre: Tensor  # their mean, with classes weighted evenly
    by_frequency: bool

    @classmethod
    def fit(
        cls, examples: Examples, used: Tensor, names: Names, by_frequency: bool, generator: torch.Generator
    ) -> "Regression":
        """On the examples at the indices `used`. Classes are equally likely, unless `by_frequency`."""
        chosen = used[sample_evenly(examples.targets[used], MAX_LANDMARKS, generator)]
        kernel = Kernel.fit(examples.points[chosen].float(), examples.labels[chosen], generator)
        votes, photos = _regress(examples, used, kernel, names.text)
        embeddings = examples.embeddings[chosen].float()
        centre = even_weights(examples.targets[chosen]) @ embeddings / len(chosen)
        return cls(kernel, votes, photos, photos > 0, names, embeddings, centre, by_frequency)

    def leaves(self, blend: Blend, all_photos: Tensor | None = None) -> Leaves:
        """A fold gives `all_photos`, or the blend would learn that the answer is a leaf that has lost one."""
        photos, text, has_photos = self.photos, self.names.text, self.photos > 0

        def crowd(counts: Tensor) -> Tensor:
            logs = counts.clamp(min=1).log()
            return logs - logs[has_photos].mean()

        photo_bias = BIAS(photos) + CROWDING * crowd(photos)
        photo_bias += blend.crowding * crowd(photos if all_photos is None else all_photos)
        photo_bias = photo_bias.where(has_photos, BIAS.none + blend.bonus)

        mean_logits, name_share = text @ self.centre, 1 + blend.names * has_photos
        bias = photo_bias + name_share * NAME_BIAS(photos) * (mean_logits - mean_logits.mean())
        if self.by_frequency:
            bias += ((photos + 1) / (photos + 1).mean()).log()
        trust = (name_share * NAME(photos))[:, None]
        rows = torch.cat([(1 + blend.photos) * self.votes, trust * text, bias[:, None], -trust], dim=1)
        return Leaves(self.kernel, rows, text, photos, self.embeddings)

    def name_map(self, blend: Blend) -> NameMap:
        """It gives a new name the row of a leaf without photos."""
        text, scale = self.names
        bias = BIAS.none + blend.bonus - NAME_BIAS.none * (text @ self.centre).mean().item()
        offset = F.pad(torch.tensor([bias, -NAME.none]), (self.votes.shape[1] + text.shape[1], 0))
        return NameMap(torch.tensor(NAME.none * scale), NAME_BIAS.none * scale * self.centre, offset)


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
    photos = photos.where((photos >= min(0.5, photos.max().item())) | has_label, 0)
    has_photos = photos > 0
    rivals = RIVALS * photos[has_photos].clamp(min=1).rsqrt().mean()
    votes = (VOTES(photos) + rivals).clamp(min=VOTES.many / 2) * has_photos

    def wanted(chunk: Tensor) -> Tensor:
        labelled, named = memberships(chunk)
        return votes * labelled + ECHO(photos) * named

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
