"""What is wrong with a collection of labelled photos, as their features show it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.familiarity import Familiarity
from protect.classifier.kernel import ROWS, Layout
from protect.classifier.learning import Learner
from protect.classifier.linking import Links, link
from protect.classifier.photos import Photos, Role
from protect.hierarchy.tree import Tree

SAME_PHOTO = 0.98  # a cosine that a photo keeps when it is saved again
DOUBTED = 0.1  # of its label's probability over the best one's, below which a photo does not judge the others
MISFILED, MISFILED_CHANCES = 0.02, 0.3  # its label's probability is below the one, and the other times chance
LIKENESS_WEIGHT = 15.0  # of a photo's mean cosine with its classmates, beside its label's log-probability
WRONG_SHARE = 0.05  # of the labels, as the temperature assumes
FEWEST_PHOTOS, THIN_SHARE = 4, 0.25  # the share is of the median class's photos
CONFUSED_SHARE, FEWEST_CONFUSED = 0.25, 3  # of two classes' photos, that are taken for each other


@dataclass(frozen=True)
class Misfiled:
    image: str
    label: str
    likelier: str
    probability: float  # of the likelier class


@dataclass(frozen=True)
class Filed:
    image: str
    label: str


@dataclass(frozen=True)
class Shared:
    image: str
    other: str
    is_copy: bool  # if not, the two look like frames of one burst


@dataclass(frozen=True)
class Thin:
    label: str
    photos: int  # with each burst counted once


@dataclass(frozen=True)
class Confused:
    labels: tuple[str, str]
    share: float  # of their photos


@dataclass(frozen=True)
class Inspection:
    """Each list has the surest or the worst first."""

    images: int
    misfiled: list[Misfiled]
    two_labels: list[list[Filed]]
    outliers: list[Filed]
    shared: list[Shared]
    copies: list[list[str]]
    bursts: list[list[str]]
    thin: list[Thin]
    confused: list[Confused]


class Inspector:
    def __init__(self, photos: Photos, tree: Tree, layout: Layout, learner: Callable[[Collection], Learner]) -> None:
        self.photos, self.tree, self._layout, self._learner = photos, tree, layout, learner
        self.collection = Collection(photos, tree, layout)

    @cached_property
    def opinions(self) -> tuple[HeldOut, Tensor, Tensor] | None:
        """Photos scored by models that saw neither their burst nor a doubted label; the probabilities; the trusted."""
        bursts, is_doubted, opinions = self.collection.bursts, torch.zeros(len(self.photos), dtype=torch.bool), None
        for _ in range(2):
            photos = replace(self.photos, roles=torch.where(is_doubted, Role.SPARE, Role.SHOT))
            # The rest of a scene may vouch for a photo: this asks whether it is filed well, not how hard it is.
            collection = Collection(photos, self.tree, self._layout, Links(bursts, bursts))
            held_out = self._learner(collection).cross_validate(enough=2 * len(photos))
            # A name alone is too weak a witness against a class's only photo.
            if not held_out or not (~held_out.alone & ~is_doubted[held_out.photos]).any():
                break
            held_out = _rows(held_out, ~held_out.alone)
            is_trusted = ~is_doubted[held_out.photos]
            probabilities = _calibrated(held_out)
            opinions = held_out, probabilities, is_trusted

            odds = _own_probabilities(held_out, probabilities) / probabilities.amax(-1)
            is_doubted = torch.isin(bursts, bursts[held_out.photos[odds < DOUBTED]])
            if not is_doubted.any() or is_doubted.all():
                break
        return opinions

    @cached_property
    def support(self) -> Tensor:
        """For each photo's label, by which the findings are ranked. It is infinite where nothing can judge it."""
        support = torch.full([len(self.photos)], torch.inf)
        if self.opinions:
            held_out, probabilities, is_trusted = self.opinions
            points, labels, weights = (
                self.collection.points[held_out.photos].float(),
                held_out.labels,
                is_trusted.float(),
            )
            sums = points.new_zeros(len(self.tree.leaves), points.shape[1]).index_add_(
                0, labels, points * weights[:, None]
            )
            classmates = (labels.bincount(weights)[labels] - weights).clamp(min=1)
            likeness = ((points * sums[labels]).sum(-1) - weights) / classmates
            support[held_out.photos] = _own_probabilities(held_out, probabilities).log() + LIKENESS_WEIGHT * likeness
        return support

    def inspect(self, others: Photos | None = None) -> Inspection:
        """`others` are photos that should share none with these, such as a test set's. Their labels are not read."""
        misfiled, outliers, confused = self._judged(*self.opinions) if self.opinions else ([], [], [])
        paths, targets, same = self.photos.paths, self.photos.targets.tolist(), self._same_photos()
        two_labels = [group for group in _groups(same) if len({targets[index] for index in group}) > 1]
        copies = _groups(list(zip(same, targets, strict=True)))
        bursts = [group for group in _groups(self.collection.bursts.tolist()) if len({same[i] for i in group}) > 1]
        return Inspection(
            images=len(paths),
            misfiled=misfiled,
            two_labels=[list(map(self._filed, group)) for group in two_labels],
            outliers=outliers,
            shared=self._shared(others) if others else [],
            copies=[[paths[index] for index in group] for group in copies],
            bursts=[[paths[index] for index in group] for group in bursts],
            thin=self._thin(),
            confused=confused,
        )

    def _name(self, label: int) -> str:
        return self.tree.full_name(self.tree.leaf_nodes[label])

    def _filed(self, index: int) -> Filed:
        return Filed(self.photos.paths[index], self.tree.full_name(int(self.photos.targets[index])))

    def _judged(
        self, held_out: HeldOut, probabilities: Tensor, is_trusted: Tensor
    ) -> tuple[list[Misfiled], list[Filed], list[Confused]]:
        own, (surest, best) = _own_probabilities(held_out, probabilities), probabilities.max(-1)
        is_outlier = torch.zeros_like(is_trusted)
        if familiarity := Familiarity.fit(held_out.scores.rows(is_trusted)):
            doubt = familiarity.doubt(held_out.scores.evidence)
            is_outlier = (doubt.unrelated > 0.5) | ((doubt.novel > 0.5) & (own < DOUBTED))
        is_misfiled = (own < min(MISFILED, MISFILED_CHANCES / len(self.tree.leaves))) & ~is_outlier
        labels, answers, order = (
            held_out.labels.tolist(),
            best.tolist(),
            self.support[held_out.photos].argsort(stable=True),
        )
        confused = _confused_pairs(labels, answers)
        # Between two classes that it cannot tell apart, the model's opinion is worth nothing.
        is_misfiled &= torch.tensor([frozenset(pair) not in confused for pair in zip(labels, answers, strict=True)])
        filed = [self._filed(index) for index in held_out.photos.tolist()]
        misfiled = [
            Misfiled(filed[row].image, filed[row].label, self._name(int(best[row])), surest[row].item())
            for row in order[is_misfiled[order]].tolist()
        ]
        outliers = [filed[row] for row in order[is_outlier[order]].tolist()]
        pairs = [Confused((self._name(min(pair)), self._name(max(pair))), share) for pair, share in confused.items()]
        return misfiled, outliers, sorted(pairs, key=lambda pair: -pair.share)

    def _thin(self) -> list[Thin]:
        labels = self.collection.labels[self.collection.bursts.unique()]
        counts = labels[labels >= 0].bincount(minlength=len(self.tree.leaves))
        enough = max(FEWEST_PHOTOS, THIN_SHARE * counts.median().item())
        order = counts.argsort(stable=True)
        return [Thin(self._name(label), int(counts[label])) for label in order[counts[order] < enough].tolist()]

    def _same_photos(self) -> list[int]:
        """For each photo, the index of the first that it is a copy of."""
        points, firsts = self.collection.points, list(range(len(self.photos)))
        for start, rows in zip(range(0, len(points), ROWS), points.split(ROWS), strict=True):
            cosines, nearest = _nearest(rows, points[: start + ROWS], before=start)
            for row in (cosines > SAME_PHOTO).nonzero()[:, 0].tolist():
                firsts[start + row] = firsts[nearest[row]]
        return firsts

    def _shared(self, others: Photos) -> list[Shared]:
        own, count = self.collection.points, len(self.photos)
        points = torch.cat([self.collection.standardizer(rows).to(own.dtype) for rows in others.features.split(ROWS)])
        cosines, nearest = map(torch.cat, zip(*(_nearest(rows, own) for rows in points.split(ROWS)), strict=True))
        classes = torch.cat([self.photos.targets, self.photos.targets[nearest]])
        bursts = link(torch.cat([own, points]), classes, torch.zeros_like(classes), torch.zeros_like(classes)).bursts
        is_copy, order = cosines > SAME_PHOTO, cosines.argsort(descending=True, stable=True)
        is_shared = is_copy | (bursts[count:] == bursts[nearest])
        return [
            Shared(self.photos.paths[nearest[row]], others.paths[row], bool(is_copy[row]))
            for row in order[is_shared[order]].tolist()
        ]


def _own_probabilities(held_out: HeldOut, probabilities: Tensor) -> Tensor:
    return probabilities.gather(1, held_out.labels[:, None])[:, 0]


def _calibrated(held_out: HeldOut) -> Tensor:
    """At the likeliest temperature, given that some labels are wrong at random. Those would raise a plain one."""
    logits = held_out.scores.logits

    def likelihood(temperature: float) -> float:
        own = _own_probabilities(held_out, (logits / temperature).softmax(-1))
        return ((1 - WRONG_SHARE) * own + WRONG_SHARE / logits.shape[1]).log().sum().item()

    return (logits / max(torch.logspace(-0.3, 0.9, 13).tolist(), key=likelihood)).softmax(-1)


def _confused_pairs(labels: list[int], answers: list[int]) -> dict[frozenset[int], float]:
    """With the share of their photos that are taken for each other."""
    sizes = Counter(labels)
    swaps = Counter(frozenset(pair) for pair in zip(labels, answers, strict=True) if pair[0] != pair[1])
    shares = {pair: count / sum(sizes[label] for label in pair) for pair, count in swaps.items()}
    return {pair: share for pair, share in shares.items() if share >= CONFUSED_SHARE and swaps[pair] >= FEWEST_CONFUSED}


def _rows(held_out: HeldOut, chosen: Tensor) -> HeldOut:
    return HeldOut(held_out.scores.rows(chosen), *(column[chosen] for column in held_out[1:]))


def _nearest(rows: Tensor, points: Tensor, before: int | None = None) -> tuple[Tensor, Tensor]:
    """Each row's cosine with its nearest point, and that point. Row i looks only below `before + i`, if given."""
    best, nearest = torch.full([len(rows)], -1.0), torch.zeros(len(rows), dtype=torch.long)
    for start, part in zip(range(0, len(points), ROWS), points.split(ROWS), strict=True):
        cosines = rows.float() @ part.float().T
        own, index = (cosines if before is None else cosines.tril(before - start - 1)).max(-1)
        best, nearest = best.maximum(own), nearest.where(best >= own, start + index)
    return best, nearest


def _groups(kinds: list[int] | list[tuple[int, int]]) -> list[list[int]]:
    """The indices of each kind that occurs more than once, the largest group first."""
    members = defaultdict(list)
    for index, kind in enumerate(kinds):
        members[kind].append(index)
    return sorted((group for group in members.values() if len(group) > 1), key=len, reverse=True)
